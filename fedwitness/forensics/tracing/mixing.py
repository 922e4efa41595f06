"""Divides a rule's result among the updates that went into it. It looks only at the numbers, so any rule will do."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.defenses.geometry import combine, gram, norm

#: Yields the updates anew at each call, so that they need not all be in memory.
Rows = Callable[[], Iterable[Vector]]

# A rest below this share of the result's length is rounding.
_ROUNDING = 1e-5
# Just enough to settle the factors of updates that repeat each other.
_PULL_TO_WEIGHTS = 1e-9
# Noise takes far more than this share of a result's values beyond the range of the updates.
_FEW = 1e-3


@dataclass(frozen=True)
class Mix:
    """A result as a sum of the updates, each times its factor.

    A rule that works by coordinate, such as the median, is no such sum. Its `cut` is what it took off each coordinate
    of the sum, which is charged to the updates that lay beyond its `result` there, by how far they did.
    """

    factors: Vector
    result: Vector | None = None

    def parts(self, rows: Rows) -> Iterator[Vector]:
        """Yield each update's part of the result."""
        if (result := self.result) is None:
            yield from (factor * row for factor, row in zip(self.factors, _doubles(rows), strict=True))
            return
        cut = combine(rows(), self.factors) - result

        def beyond(row: Vector) -> Vector:
            return np.asarray(np.maximum(np.sign(cut) * (row - result), 0))

        total = combine(map(beyond, rows()), self.factors)
        rate = np.clip(np.divide(cut, total, out=np.zeros_like(cut), where=total > 0), -1, 1)
        for factor, row in zip(self.factors, _doubles(rows), strict=True):
            yield factor * (row - rate * beyond(row))


def find_mix(rows: Rows, weights: Vector, result: Vector) -> Mix:
    """Return the mix of the rows that is nearest to `result`. What no mix explains, such as noise, is in no part."""
    factors = weights / weights.sum()
    if _is_sum(rows, factors, result):
        return Mix(factors)
    factors = _fitted_factors(np.array([*rows(), result.astype(np.float64)]), factors)
    return Mix(factors, None if _is_sum(rows, factors, result) or not _is_within(rows, result) else result)


def _fitted_factors(matrix: Vector, usual: Vector) -> Vector:
    """Fit the last row by the others, in least squares with no negative factor."""
    products = gram(matrix)
    lengths = np.sqrt(products.diagonal()[:-1])
    lengths[lengths == 0] = 1
    root = np.linalg.cholesky(products[:-1, :-1] / np.outer(lengths, lengths) + _PULL_TO_WEIGHTS * np.eye(len(usual)))
    target = products[:-1, -1] / lengths + _PULL_TO_WEIGHTS * usual * np.minimum(lengths, np.median(lengths))
    return np.asarray(nnls(root.T, np.linalg.solve(root, target), maxiter=100 * len(usual))[0] / lengths)


def _is_sum(rows: Rows, factors: Vector, result: Vector) -> bool:
    return norm(combine(rows(), factors) - result) <= _ROUNDING * norm(result)


def _is_within(rows: Rows, result: Vector) -> bool:
    """Whether nearly every value of the result lies between the updates' values and 0, as one with noise does not."""
    low, high = np.zeros((2, len(result)))
    for row in rows():
        np.minimum(low, row, out=low)
        np.maximum(high, row, out=high)
    slack = _ROUNDING * (high - low)
    return bool(np.mean((result < low - slack) | (result > high + slack)) <= _FEW)


def _doubles(rows: Rows) -> Iterator[Vector]:
    return (np.asarray(row, np.float64) for row in rows())
