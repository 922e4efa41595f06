"""The four kinds of target that a sample's `y` can hold, and the checks that an array is of one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Targets

#: In a row of `tokens`, marks a place that is neither trained on nor scored. Hugging Face uses the same number.
UNSCORED = -100
MAX_CLASSES = 100_000
MAX_TOKENS = 2**20

#: The built-in objective for each kind of target.
OBJECTIVES: dict[Targets, str] = {
    "classes": "classification",
    "numbers": "regression",
    "labels": "multi-label",
    "tokens": "next-token",
}
DESCRIPTIONS: dict[Targets, str] = {
    "classes": "one class for each sample",
    "numbers": "numbers to predict",
    "labels": "a row of 0 and 1 for each sample",
    "tokens": "the next token at each place of a text",
}
REGRESSION_HINT = "To predict a number, set objective: regression."
_MOST_LIKELY_CLASSES = 20

Array = NDArray[Any]


def checked(kind: Targets, x: Array, y: Array, width: int, part: str) -> tuple[Array, int]:
    """Return `y` in the standard shape and type of its kind, and the number of outputs that a model needs for it.

    `width` is that number if it is known, or else 0. Raises `ValueError`, which names the `part` of the data.
    """
    y = np.asarray(y)
    if y.dtype.kind not in "biuf":
        raise ValueError(f"the {part} labels must be numbers, not {y.dtype.name}")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError(f"the {part} labels must all be finite. Leave out the samples that have none.")
    return _CHECKS[kind](x, y, width, f"the {part} labels")


def likely_kind(x: Array, y: Array, width: int) -> Targets:
    """Guess the kind of target from the arrays, and from the number of outputs if that is not 0."""
    y = np.asarray(y)
    are_whole = y.dtype.kind in "iu"
    if y.ndim < 2:
        could_be_classes = are_whole and y.size and y.min() >= 0 and 0 < y.max() < MAX_CLASSES
        return "classes" if width > 1 or (not width and could_be_classes) else "numbers"
    if width in (0, y.shape[1]) and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all():
        return "labels"
    if are_whole and x.dtype.kind in "iu" and x.shape == y.shape and width != y.shape[1]:
        return "tokens"
    return "classes" if width > y.shape[1] else "numbers"


def _classes(x: Array, y: Array, width: int, name: str) -> tuple[Array, int]:
    if not width and y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.dtype.kind == "f" and y.ndim == 1 and (y != np.round(y)).any():
        raise ValueError(f"{name} must be whole numbers from 0, and one is {y[y != np.round(y)][0]}. {REGRESSION_HINT}")
    if y.ndim != 1 or y.min() < 0 or y.max() >= (width or MAX_CLASSES):
        shape = "" if y.ndim == 1 else f", one for each sample, and their shape is {y.shape}"
        raise ValueError(f"{name} must be whole numbers from 0 to {(width or MAX_CLASSES) - 1}{shape}")
    return y if y.dtype.kind in "iu" else y.astype(np.int64), width or int(y.max()) + 1


def _numbers(x: Array, y: Array, width: int, name: str) -> tuple[Array, int]:
    y = _columns(y, width, name)
    return y.astype(np.float64, copy=False), y.shape[1]


def _labels(x: Array, y: Array, width: int, name: str) -> tuple[Array, int]:
    y = _columns(y, width, name)
    if len(others := y[(y != 0) & (y != 1)]):
        raise ValueError(f"{name} must be 0 or 1, with a column for each label, and one is {others[0]}")
    return y.astype(np.float32, copy=False), y.shape[1]


def _columns(y: Array, width: int, name: str) -> Array:
    columns = y[:, np.newaxis] if y.ndim == 1 else y
    if columns.ndim != 2 or not columns.shape[1] or width not in (0, columns.shape[1]):
        raise ValueError(f"{name} must have the shape (samples, {width or 'outputs'}), not {y.shape}")
    return columns


def _tokens(x: Array, y: Array, width: int, name: str) -> tuple[Array, int]:
    advice = "Samples.next_token makes x and y from rows of tokens."
    if x.ndim != 2 or x.shape != y.shape or x.dtype.kind not in "iu" or y.dtype.kind not in "iu":
        found = f"x is {x.dtype.name} {x.shape} and y {y.dtype.name} {y.shape}"
        raise ValueError(f"{name} and inputs must be tokens of one shape, (samples, length), but {found}. {advice}")
    y = y.astype(np.int64, copy=False)
    is_scored = y != UNSCORED
    for row in np.flatnonzero(~is_scored.any(axis=1))[:1]:
        raise ValueError(f"{name} are all {UNSCORED} in row {row}. Leave out the rows with nothing to predict.")
    lowest, highest = min(int(x.min()), int(y[is_scored].min())), max(int(x.max()), int(y.max()))
    if lowest < 0 or highest >= (width or MAX_TOKENS):
        problem = (
            f"must be tokens from 0 to {(width or MAX_TOKENS) - 1}, and one is {lowest if lowest < 0 else highest}"
        )
        raise ValueError(f"{name} and inputs {problem}. In the labels, {UNSCORED} marks a place not to score.")
    # Hugging Face's models shift the labels themselves. Here a model would only learn to copy its input.
    if ((y == x) | ~is_scored).all():
        raise ValueError(f"{name} are the inputs themselves, and must be the tokens that follow. {advice}")
    return y, width or highest + 1


_CHECKS: dict[Targets, Callable[[Array, Array, int, str], tuple[Array, int]]] = {
    "classes": _classes,
    "numbers": _numbers,
    "labels": _labels,
    "tokens": _tokens,
}


def are_many_with_gaps(count: int, span: float) -> bool:
    """Whether `count` distinct labels within `span` are too many, and too far apart, to be classes."""
    return _MOST_LIKELY_CLASSES < count <= span
