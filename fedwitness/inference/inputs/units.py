"""Brings arrays into the units of a task's training data. A wrong scale would give wrong answers in silence."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data import meaning

from ...errors import InputError
from ...runs.results import first_few
from .columns import Columns
from .task_format import TaskFormat

# How far from a whole number a pixel may lie once its standardisation is undone. Published means are rounded.
_PIXEL_TOLERANCE = 0.1
# Values that all stay below this need not be on a scale to 255.
_DIM = 32
# So many evenly spaced values are enough to judge the units of features by.
_JUDGED_VALUES = 2**20
# A column whose values lie this many deviations from the training mean, on average, is worth a note.
_FAR = 10


def in_training_units(x: NDArray[Any], task: TaskFormat, notes: list[str]) -> NDArray[Any]:
    """Return a batch in the units of the training data. Raises `InputError` if its own cannot be told."""
    if task.encoding.feature_mean:
        rows = _spread(x.reshape(-1, len(task.encoding.feature_mean)))
        _require_raw_features(rows, (rows - task.encoding.feature_mean) / task.encoding.feature_std)
    elif len(task.input_shape) == 3 and (white := white_of(task)):
        return _pixels(x, white, task, notes)
    return x


def check_columns(x: NDArray[Any], task: TaskFormat, columns: Columns, notes: list[str]) -> None:
    """Refuse a table, by column, whose numbers look standardised. Note those that may be in another unit."""
    sources = columns.sources[columns.is_number]
    mean, std = (np.array(v)[columns.is_number] for v in (task.encoding.feature_mean, task.encoding.feature_std))
    is_given = ~np.isnan(rows := _spread(x)[:, sources])
    if is_given.any():
        scores = np.where(is_given, (rows - mean) / std, 0)
        _require_raw_features(rows[is_given], scores[is_given])
        is_far = np.abs(scores).sum(axis=0) > _FAR * is_given.sum(axis=0)
        if far := [columns.names[n] for n in sources[is_far]]:
            distance = f"over {_FAR} deviations from the training mean"
            notes.append(f"The values of {first_few(far)} lie {distance}, on average. Are they in another unit?")


def white_of(task: TaskFormat) -> int | None:
    """Return 255 or 1, if the training images ran from 0 to that. Without the data, their moments tell."""
    if task.data:
        low, high = task.data.test.x.min(), task.data.test.x.max()
        return None if low < 0 else 1 if high <= 1 else 255 if _DIM < high <= 255 else None
    mean, std = np.array(task.model.input_mean), np.array(task.model.input_std)
    is_from_files = any(phrase.startswith(meaning.class_("folder", "")) for phrase in task.encoding.meaning[:1])
    if is_from_files or ((mean == 0).all() and (std == 255).all()):
        return 255
    # Values from 0 to w have a variance of at most mean * (w - mean).
    whites = (1, 255) if (mean + 3 * std).max() > _DIM else (1,)
    return next((white for white in whites if (std**2 <= 1.001 * mean * (white - mean)).all()), None)


def _pixels(x: NDArray[Any], white: int, task: TaskFormat, notes: list[str]) -> NDArray[Any]:
    low, high = float(x.min()), float(x.max())
    is_whole = x.dtype.kind != "f" or bool((x == np.round(x)).all())
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (task.model.input_mean, task.model.input_std))
    if low >= 0 and high <= 1:
        if white == 1 or x.dtype.kind in "iu":
            return x
        notes.append("The pixels run from 0 to 1, and were multiplied by 255 to match the training images.")
        return np.asarray(x * 255.0)
    if low >= 0 and high <= 255 and (is_whole or high > _DIM):
        if white == 255:
            return x
        notes.append("The pixels run from 0 to 255, and were divided by 255 to match the training images.")
        return np.asarray(x / 255.0)
    undone = (x * std + mean) * (255 / white)
    if np.abs(undone - np.clip(np.round(undone), 0, 255)).max() <= _PIXEL_TOLERANCE:
        notes.append("The pixels were standardised already, with the task's mean and deviation.")
        return np.asarray(np.round(undone) * (white / 255))
    raise InputError(
        f"the pixels run from {low:.4g} to {high:.4g}, so their scale cannot be told. "
        "Save them from 0 to 255 or from 0 to 1, without standardising them."
    )


def _spread(rows: NDArray[Any]) -> NDArray[np.float64]:
    return rows[:: 1 + rows.size // _JUDGED_VALUES].astype(np.float64)


def _require_raw_features(values: NDArray[Any], scores: NDArray[Any]) -> None:
    """Refuse values that are far more plausible as standardised ones than as raw ones, whose `scores` these are."""
    as_raw, as_standardised = (np.log1p(np.abs(numbers)).mean() for numbers in (scores, values))
    # A standard normal value gives about 0.53. Outliers of small or positive features are not mistaken for such.
    if as_raw > 1.5 * max(as_standardised, 0.6) and as_standardised > 0.15 and values.min() < 0:
        raise InputError("the features look standardised already. Give them in the units of the training data.")
