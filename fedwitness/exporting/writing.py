"""`fedwitness.export`: writes a task's final model with all that it takes to use it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwitness.fl_nodes.file_format import file_pieces
from fedwitness.fl_nodes.model_file import digest_of_weights
from fedwitness.fl_nodes.weights import Weights

from ..errors import InputError
from ..extras import needing
from ..runs.folder import PathLike
from ..runs.new_folder import new_folder, require_new_folder
from .card import model_card
from .description import CARD, DESCRIPTION, ONNX, WEIGHTS, Description, OnnxFile
from .history import AuditedLedger
from .runner import OwnCode, Runner


@dataclass(frozen=True)
class ExportedModel:
    """A folder that `export` wrote. It can be passed wherever that folder's path can."""

    folder: Path
    task_id: str
    #: The audit's verdict on the model's history: valid, invalid or incomplete.
    verdict: str
    files: list[str]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        """Return what `fedwitness export --json` prints."""
        return vars(self) | {"folder": str(self.folder)}

    def __fspath__(self) -> str:
        return str(self.folder)


def export(
    run: PathLike,
    out: PathLike,
    *,
    task: str | None = None,
    onnx: bool = False,
    model: Any = None,
    objective: Any = None,
    checkpoint: PathLike | None = None,
    rules: Sequence[Any] = (),
    secret: PathLike | None = None,
) -> ExportedModel:
    """Write the final model of `task`, by default the last that finished, into the new or empty folder `out`.

    `run` is a run folder, an evidence folder or a role's folder. It is audited for the model card, with `checkpoint`,
    `rules` and `secret` as `audit` takes them. `onnx` adds model.onnx, for which a `model` or an `objective` of your
    own must be given, as a scenario names it or as the object itself.

    Raises `InputError` for bad input, and `DamagedLedger` if a block or a file was changed. Nothing is written then.
    """
    require_new_folder(folder := Path(out).expanduser())
    ledger = AuditedLedger(run, checkpoint, rules, secret)
    history = ledger.history(ledger.last_finished() if task is None else task)
    weights, notes = history.weights(), ledger.notes_on(history.task.task_id)
    if digest_of_weights({t.name: weights[t.name] for t in history.model.tensors}) != history.origin.sha256:
        raise InputError("the final model's file is not laid out as a node writes it, so no export could be verified")
    description, content = history.description(digest_of_weights(weights)), None
    if onnx:
        content, file = onnx_file(description, weights, OwnCode(model, objective), notes)
        description = description.model_copy(update={"onnx": file})
    elif model is not None:
        Runner(description, weights, OwnCode(model, objective), notes)  # So that a wrong one shows now.
    with new_folder(folder, last=DESCRIPTION) as draft:
        try:
            with (draft / WEIGHTS).open("wb") as stream:
                stream.writelines(file_pieces(weights))
            if content:
                (draft / ONNX).write_bytes(content)
            (draft / CARD).write_text(model_card(history, description), encoding="utf-8")
            description.write(draft)
        except OSError as error:
            raise InputError(f"--out: cannot write {folder}: {error.strerror}") from None
    files = [WEIGHTS, DESCRIPTION, CARD, *[ONNX] * onnx]
    return ExportedModel(folder, history.task.task_id, description.audit.verdict, files, notes)


def onnx_file(description: Description, weights: Weights, own: OwnCode, notes: list[str]) -> tuple[bytes, OnnxFile]:
    """Return the content of model.onnx, and what model.json says of it."""
    with needing("onnx"):
        from .onnx_writing import onnx_model

    content, libraries = onnx_model(description, Runner(description, weights, own, notes))
    return content, OnnxFile(sha256=hashlib.sha256(content).hexdigest(), libraries=libraries)
