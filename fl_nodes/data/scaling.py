"""Finds the means and deviations by which inputs are standardised, in blocks of rows that fit the processor's cache."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BLOCK_VALUES = 2**16
_IMAGES_IN_A_SUM = 1000  # It decides how the sums round, and so every model's bits.


class Rows(Protocol):
    """An array, or anything that builds its rows when it is sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


def mean_and_deviation(rows: Rows) -> tuple[Floats, Floats]:
    """Return each column's mean and standard deviation, as NumPy's are. A constant column's deviation is given as 1."""
    first, varies = rows[:1], np.zeros(rows.shape[1:], bool)

    def squares(block: NDArray[Any]) -> Floats:
        # Not by the deviation, which rounding makes more than 0 for a constant such as 0.1.
        if not varies.all():
            varies[...] |= (block != first).any(axis=0)
        differences = block - mean
        return np.square(differences, out=differences)  # type: ignore[no-any-return]

    with np.errstate(over="ignore", invalid="ignore"):  # The checks of the result name the cause.
        mean = _column_means(rows, lambda block: block)
        deviation = np.sqrt(_column_means(rows, squares))
    return mean, np.where(varies & (deviation > 0), deviation, 1)


def scaled(rows: Rows, mean: Floats, deviation: Floats) -> NDArray[np.float32]:
    """Return the rows standardised, in a new array."""
    result = np.empty(rows.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in _blocks(rows):
            np.divide(rows[block] - mean, deviation, out=result[block])
    return result


def channel_mean_and_deviation(images: NDArray[Any]) -> tuple[Floats, Floats]:
    """Return each channel's mean and standard deviation. A constant channel's deviation is given as 1."""
    means, squares = np.zeros((2, images.shape[1]))
    for start in range(0, len(images), _IMAGES_IN_A_SUM):
        some = images[start : start + _IMAGES_IN_A_SUM]
        own_means, own_squares = zip(*(_moments(some[block]) for block in _blocks(some)), strict=True)
        means += np.concatenate(own_means).sum(axis=0) / len(images)
        squares += np.concatenate(own_squares).sum(axis=0) / len(images)
    deviations = np.sqrt(np.maximum(squares - means**2, 0))
    return means, np.where(deviations > 0, deviations, 1)


def _moments(images: NDArray[Any]) -> tuple[Floats, Floats]:
    """Return the mean and the mean square of each image's channels."""
    # Bytes add up exactly in any order, so they get the quickest.
    pixels = images.astype(np.float64, order="C" if images.dtype == np.uint8 and _is_by_row(images) else "K")
    return pixels.mean(axis=(2, 3)), np.square(pixels, out=pixels).mean(axis=(2, 3))


def _column_means(rows: Rows, term: Callable[[NDArray[Any]], NDArray[Any]]) -> Floats:
    total = None
    for block in _blocks(rows):
        terms = term(rows[block])
        total = (terms if total is None else np.concatenate([total, terms])).sum(0, np.float64, keepdims=True)
    assert total is not None
    return total[0] / rows.shape[0]  # type: ignore[no-any-return]


def _blocks(rows: Rows) -> Iterator[slice]:
    """Cut the rows into blocks. NumPy adds a column that lies together in memory in pairs, so that is not cut."""
    count, width = rows.shape[0], math.prod(rows.shape[1:])
    step = max(1, _BLOCK_VALUES // width if width > 1 and _is_by_row(rows) else count)
    return (slice(start, start + step) for start in range(0, max(1, count), step))


def _is_by_row(rows: Rows) -> bool:
    return not isinstance(rows, np.ndarray) or rows.strides[0] == max(rows.strides)
