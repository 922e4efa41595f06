"""`fedwitness.predict`: reads new inputs as training read its own, and runs an exported model on them."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedwitness.fl_nodes.exchange.store import file_digest

from ..errors import BadSetting, InputError, suggestion
from ..inference.inputs.raw import Labels, RawInputs
from ..inference.inputs.reading import blamed_on, read_raw
from ..inference.inputs.task_format import TaskFormat
from ..runs.folder import PathLike
from .description import DESCRIPTION, ONNX, WEIGHTS, Description, spelled_out
from .metrics import metrics_of
from .onnx_running import OnnxRunner
from .predictions import PredictionResult, answers_of, require_usable_out
from .runner import Outputs, OwnCode, Runner, require_predictable
from .weights import read_weights

DATA_KEYS = ("columns", "decimal", "encoding", "label", "missing", "relabel", "separator", "size")
MAX_OUTPUT_VALUES = 2**29
# Scaled values that are held at once.
_BLOCK_VALUES = 2**20

_Model = Callable[[RawInputs, slice], Outputs]


def predict(
    folder: PathLike,
    inputs: Any,
    out: PathLike | None = None,
    *,
    onnx: bool = False,
    model: Any = None,
    objective: Any = None,
    overrides: Mapping[str, Any] | None = None,
) -> PredictionResult:
    """Run the exported model in `folder` on `inputs`, and with `out` write a CSV file with a row for each.

    `inputs` is a table, an .npz or .npy file, a picture or a folder of them, a list of such paths, an array, or a pair
    `(x, y)`. If they have labels, the result has `metrics`. `overrides` has keys such as `data.columns`, for files
    that differ from the training files. `onnx` runs model.onnx in place of the weights.

    A `model` or an `objective` of your own runs only if it is given. Raises `InputError` for bad input.
    """
    path, notes = Path(folder).expanduser(), list[str]()
    task = (description := _checked_description(path)).task_format(_data_keys(overrides or {}))
    sources = _sources(inputs, task)
    if out is not None:
        require_usable_out(Path(out).expanduser(), [path, *filter(_is_path, sources)])
    read = _read_all(sources, task, notes)
    if (count := sum(len(raw.x) for raw, _ in read)) * task.encoding.classes > MAX_OUTPUT_VALUES:
        raise InputError(f"{count} inputs give more than {MAX_OUTPUT_VALUES} outputs. Name fewer at a time.")
    run = _onnx_model(path, description) if onnx else _model(path, description, OwnCode(model, objective), notes)
    blocks = [block for source, (raw, _) in zip(sources, read, strict=True) for block in _run(run, source, raw, task)]
    values = np.concatenate([block.values for block in blocks])
    chances = [block.probabilities for block in blocks if block.probabilities is not None]
    metrics, labelled, positive = metrics_of(values, [labels for _, labels in read], description)
    files = [name for source, (raw, _) in zip(sources, read, strict=True) for name in _files(source, raw, len(sources))]
    probabilities = np.concatenate(chances) if chances else None
    result = PredictionResult(
        answers_of(values, task), probabilities, task.labels, files, metrics, labelled, positive, notes
    )
    if out is not None:
        result.write_csv(out)
    return result


def _checked_description(folder: Path) -> Description:
    description = Description.read(folder)
    require_predictable(task := description.task_format())
    if any(getattr(description, key) != value for key, value in spelled_out(task).items()):
        raise _changed(folder / DESCRIPTION)
    return description


def _changed(path: Path) -> InputError:
    return InputError(f"{path} is missing or has changed since the export. Export the model again.")


def _data_keys(overrides: Mapping[str, Any]) -> dict[str, Any]:
    known = [f"data.{key}" for key in DATA_KEYS]
    for key in (key for key in overrides if key not in known):
        raise BadSetting(key, f"predict has no such key. {suggestion(key, known)}")
    return {key.removeprefix("data."): value for key, value in overrides.items()}


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _sources(inputs: Any, task: TaskFormat) -> list[Any]:
    if isinstance(inputs, list | tuple) and inputs and all(map(_is_path, inputs)):
        return list(inputs)
    if task.columns and hasattr(inputs[0] if isinstance(inputs, tuple) and inputs else inputs, "columns"):
        raise InputError("a data frame's columns would be read by their order. Save it with to_csv, and name the file.")
    return [inputs]


def _read_all(sources: Sequence[Any], task: TaskFormat, notes: list[str]) -> list[tuple[RawInputs, Labels]]:
    """Read each source. A note names its file, unless it holds for all."""
    remarks: list[list[str]] = [[] for _ in sources]
    read = [_read(source, task, own) for source, own in zip(sources, remarks, strict=True)]
    notes += (common := [note for note in remarks[0] if all(note in own for own in remarks)])
    for source, own in zip(sources, remarks, strict=True):
        notes += [f"{source}: {note}" for note in own if note not in common]
    return read


def _read(source: Any, task: TaskFormat, notes: list[str]) -> tuple[RawInputs, Labels]:
    """Read one source. A fault in its labels costs the metrics, and not the predictions."""
    with blamed_on(source):
        raw = read_raw(source, task, notes, needs_labels=False)
    labels = Labels(np.zeros(0), np.zeros(len(raw.x), bool))
    try:
        labels = raw.labels() if raw.labels else labels
    except InputError as error:
        notes.append(f"The labels were not used: {str(error).rstrip('.')}.")
    return raw, labels


def _model(folder: Path, description: Description, own: OwnCode, notes: list[str]) -> _Model:
    path = folder / WEIGHTS
    is_intact = path.is_file() and file_digest(path) == description.weights_sha256
    if not (weights := is_intact and read_weights(path, description.model, description.origin.sha256)):
        raise _changed(path)
    return Runner(description, weights, own, notes)


def _onnx_model(folder: Path, description: Description) -> _Model:
    if description.onnx is None:
        raise InputError(f"{folder} has no ONNX model. Export it with --onnx.")
    content = path.read_bytes() if (path := folder / ONNX).is_file() else b""
    if hashlib.sha256(content).hexdigest() != description.onnx.sha256:
        raise _changed(path)
    return OnnxRunner(content, description.task_format())


def _run(run: _Model, source: Any, raw: RawInputs, task: TaskFormat) -> list[Outputs]:
    size, blocks = max(2, _BLOCK_VALUES // math.prod(task.input_shape)), []
    with blamed_on(source):
        for start in range(0, len(raw.x), size):
            blocks.append(run(raw, slice(start, start + size)))
            for row in np.flatnonzero(~np.isfinite(blocks[-1].values).all(axis=1))[:1]:
                raise InputError(f"the model gives no finite output for input {start + row + 1}. Check its values.")
    return blocks


def _files(source: Any, raw: RawInputs, sources: int) -> Sequence[str]:
    """Return each input's file, unless all come from the one that was named."""
    return raw.files or [str(source)] * len(raw.x) * (sources > 1)
