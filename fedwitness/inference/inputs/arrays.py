"""Reads arrays of inputs and labels, in the shapes and types in which people save them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.batches import as_batch
from fedwitness.fl_nodes.data.notes import counted

from ...errors import InputError
from .raw import Labels, RawInputs
from .task_format import TaskFormat
from .texts import token_rows
from .units import in_training_units


def read_arrays(x: NDArray[Any], y: NDArray[Any] | None, task: TaskFormat, notes: list[str]) -> RawInputs:
    """Check the inputs, and their labels if there are any. What was converted goes into `notes`."""
    if not x.size:
        raise InputError("x holds no input")
    inputs, read = raw_inputs(x, task, notes), _class_numbers if task.targets == "classes" else _columns
    return RawInputs(
        inputs, None if y is None else lambda: Labels(read(y, len(inputs), task), np.ones(len(inputs), bool))
    )


def raw_inputs(x: NDArray[Any], task: TaskFormat, notes: list[str]) -> NDArray[Any]:
    """Return one input or several as a batch in the units of the training data."""
    if task.columns and not task.columns.are_features and x.shape[-1:] != task.input_shape:
        raise InputError(
            f"x has the shape {x.shape}, and the task makes {task.input_shape[0]} features of a table's "
            f"{len(task.columns.names)} columns. Give the rows as a CSV file, with the columns' names in a header."
        )
    if x.dtype.kind in "US" and task.is_text:
        return token_rows(np.ravel(x).astype(str).tolist(), task)
    if x.dtype.kind not in "biuf":
        raise InputError(f"x must hold numbers, not {'text' if x.dtype.kind in 'US' else x.dtype.name}")
    if not np.isfinite(x).all():
        raise InputError("x holds NaN or infinity")
    try:
        batch = as_batch(x, task.input_shape)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not task.is_text:
        return in_training_units(batch, task, notes)
    if (batch != np.round(batch)).any() or batch.min() < 0 or batch.max() >= task.vocabulary_size:
        raise InputError(f"the task reads text, so x must hold texts, or token numbers below {task.vocabulary_size}")
    return batch.astype(np.int64)


def _class_numbers(y: NDArray[Any], count: int, task: TaskFormat) -> NDArray[np.int64]:
    """Read a label for each of `count` inputs, one label for all, or one-hot rows."""
    classes = task.encoding.classes
    is_one_hot = y.dtype.kind in "biuf" and y.size == count * classes and y.shape[-1:] == (classes,)
    if is_one_hot and np.isin(y, (0, 1)).all() and (y.sum(axis=-1) == 1).all():
        return np.asarray(y.reshape(count, classes).argmax(axis=1), np.int64)
    if y.ndim and (y.size != count or max(y.shape) != count):
        raise InputError(f"x holds {counted(count, 'input')}, and y has the shape {y.shape}. Give each one label.")
    if y.dtype.kind not in "biufUS":
        raise InputError(f"y must hold numbers or text, not {y.dtype.name}")
    if y.dtype.kind == "S":
        y = np.char.decode(y, errors="replace")
    if y.dtype.kind == "b" and task.labels == ["0", "1"]:
        y = y.astype(int)
    labels, places = np.unique(np.broadcast_to(y.ravel(), count), return_inverse=True)
    return np.array([task.class_number(label) for label in labels.tolist()], np.int64)[places]


def _columns(y: NDArray[Any], count: int, task: TaskFormat) -> NDArray[Any]:
    """Read the numbers, or the labels of 0 and 1, of each of `count` inputs."""
    shape = count, task.encoding.classes
    if y.dtype.kind not in "biuf" or not np.isfinite(y).all() or y.squeeze().shape != np.empty(shape).squeeze().shape:
        raise InputError(f"y must hold finite numbers in the shape {shape}, and has the shape {y.shape}")
    if task.targets == "labels" and not np.isin(y, (0, 1)).all():
        raise InputError("y must hold a 0 or a 1 for each label")
    return y.reshape(shape).astype(np.float64)
