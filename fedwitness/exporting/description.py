"""The files of an exported model, and model.json, which says all that it takes to use the weights."""

import json
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import Field

from fedwitness.chaincode import records
from fedwitness.chaincode.records import Digest, Name, Strict
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.data.targets import MAX_CLASSES, MAX_TOKENS

from ..errors import InputError
from ..inference.inputs.task_format import TaskFormat

FORMAT: Final = 1
DESCRIPTION, WEIGHTS, CARD, ONNX = "model.json", "model.safetensors", "README.md", "model.onnx"
MAX_DESCRIPTION_BYTES = 2**27


class Origin(Strict):
    """The task that made the model. The ids of its first and last transactions tell its history from any other."""

    task_id: Name
    task_tx_id: Digest
    finish_tx_id: Digest
    #: The digest that the ledger names, of the tensors that were trained.
    sha256: Digest


class Found(Strict):
    """How often an audit found one thing of one node."""

    kind: Literal["proof", "suspicion", "unchecked"]
    code: str
    node_id: str | None
    count: int


class AuditSummary(Strict):
    """What the audit said of the model's history when it was exported. It depends on the files that were at hand."""

    verdict: Literal["valid", "invalid", "incomplete"]
    findings: list[Found]


class Column(Strict):
    """A column of a table. If it holds categories, each has the value by which the ONNX model takes it."""

    name: str
    categories: dict[str, float] | None = None


class OnnxFile(Strict):
    sha256: Digest
    #: The versions of the libraries that wrote it. Others may write the same model in other bytes.
    libraries: dict[str, str]


class Description(Strict):
    """The content of model.json. `outputs` and `columns` spell out what `model` holds as the ledger has it."""

    format: Literal[1]
    origin: Origin
    targets: records.Targets
    outputs: list[str]
    columns: list[Column] | None
    weights_sha256: Digest
    onnx: OnnxFile | None
    audit: AuditSummary
    objective: records.ObjectiveRule | None
    batch_size: Annotated[int, Field(ge=2)]
    model: records.ModelSpec

    def task_format(self, overrides: dict[str, Any] | None = None) -> TaskFormat:
        return task_format(self.model, self.targets, overrides)

    def write(self, folder: Path) -> None:
        text = json.dumps(self.model_dump(), indent=1, ensure_ascii=False)
        (folder / DESCRIPTION).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """Raises `InputError` if the folder is no export that this release reads, and `Unreadable` if it is damaged."""
        path = folder / DESCRIPTION
        if not path.is_file():
            advice = "Export its model first" if (folder / "ledger").is_dir() else "Name a folder that `export` wrote"
            raise InputError(f"{folder} holds no {DESCRIPTION}. {advice}.")
        try:
            with path.open("rb") as file:
                values = json.loads(file.read(MAX_DESCRIPTION_BYTES))
            if isinstance(values, dict) and isinstance(found := values.get("format"), int) and found > FORMAT:
                raise InputError(f"{path} has format {found}; this release reads format {FORMAT}")
            return parse(cls, values)
        except (ValueError, RecursionError, Refusal) as error:
            raise Unreadable(f"{path} is not as `export` wrote it ({error!s:.200})") from None


class Unreadable(InputError):
    """A folder's model.json is damaged."""


def task_format(model: records.ModelSpec, targets: records.Targets, overrides: dict[str, Any] | None) -> TaskFormat:
    """Return how the task's inputs are read. Raises `InputError` if its record does not say, or contradicts itself."""
    if not ((encoding := model.encoding) and model.input_shape):
        raise InputError("the task does not say how its inputs are encoded")
    features, scaled_targets = len(encoding.feature_mean), encoding.classes * (targets == "numbers")
    if not (
        encoding.classes <= (MAX_TOKENS if targets == "tokens" else MAX_CLASSES)
        and features == len(encoding.feature_std)
        and features in (0, model.input_shape[-1])
        and {len(model.input_mean), len(model.input_std)} <= {1, model.input_shape[0]}
        and len(encoding.target_mean) == len(encoding.target_std) == scaled_targets
    ):
        raise InputError("the task's scaling does not fit its inputs and outputs")
    return TaskFormat(model, encoding, targets=targets, overrides=overrides or {})


def spelled_out(task: TaskFormat) -> dict[str, Any]:
    """Return the fields `outputs` and `columns`."""
    columns = task.columns and [Column(name=n, categories=task.columns.categories.get(n)) for n in task.columns.names]
    return {"outputs": [] if task.targets == "tokens" else task.labels, "columns": columns}
