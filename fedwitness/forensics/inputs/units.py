"""Brings arrays into the units of a task's training data. A wrong scale would give a wrong trace in silence."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from .task_format import TaskFormat

# How far from a whole number a pixel may lie once its standardisation is undone. Published means are rounded.
_PIXEL_TOLERANCE = 0.1
# Values that all stay below this need not be on a scale to 255.
_DIM = 32


def in_training_units(x: NDArray[Any], task: TaskFormat, notes: list[str]) -> NDArray[Any]:
    """Return a batch in the units of the training data. Raises `InputError` if its own cannot be told."""
    if task.encoding.feature_mean:
        _require_raw_features(x, task)
    elif len(task.input_shape) == 3 and (white := _white(task)):
        return _pixels(x, white, task, notes)
    return x


def _white(task: TaskFormat) -> int | None:
    """Return 255 or 1, if the training images ran from 0 to that. Without the data, their moments tell."""
    if task.data:
        low, high = task.data.test.x.min(), task.data.test.x.max()
        return None if low < 0 else 1 if high <= 1 else 255 if _DIM < high <= 255 else None
    mean, std = np.array(task.model.input_mean), np.array(task.model.input_std)
    if (mean == 0).all() and (std == 255).all():
        return 255
    # Values from 0 to w have a variance of at most mean * (w - mean).
    whites = (1, 255) if (mean + 3 * std).max() > _DIM else (1,)
    return next((white for white in whites if (std**2 <= 1.001 * mean * (white - mean)).all()), None)


def _pixels(x: NDArray[Any], white: int, task: TaskFormat, notes: list[str]) -> NDArray[Any]:
    low, high, is_whole = float(x.min()), float(x.max()), bool((x == np.round(x.astype(np.float64))).all())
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


def _require_raw_features(x: NDArray[Any], task: TaskFormat) -> None:
    """Refuse features that are far more plausible as standardised values than as raw ones."""
    rows = x.reshape(-1, len(task.encoding.feature_mean)).astype(np.float64)
    scores = (rows - task.encoding.feature_mean) / task.encoding.feature_std
    as_raw, as_standardised = (np.log1p(np.abs(values)).mean() for values in (scores, rows))
    if as_raw > 1.5 * max(as_standardised, 0.6):  # A standard normal value gives about 0.53.
        raise InputError("the features look standardised already. Give them in the units of the training data.")
