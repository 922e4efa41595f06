"""Sums over a matrix of updates, in float64, with no second copy of it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..weights import blocks
from .base import RuleContext, Updates, Vector

_VALUES_AT_ONCE = 2**19


def columns(updates: Updates) -> Iterator[slice]:
    step = max(1, _VALUES_AT_ONCE // len(updates))
    return (slice(start, start + step) for start in range(0, updates.shape[1], step))


def by_column(updates: Updates, reduce: Callable[[NDArray[np.float64]], Vector]) -> Vector:
    result = np.empty(updates.shape[1])
    for part in columns(updates):
        result[part] = reduce(updates[:, part].astype(np.float64))
    return result


def norm(vector: Vector) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


def norms(updates: Updates) -> Vector:
    return np.array([norm(row) for row in updates])


def combine(rows: Iterable[Vector], factors: Iterable[Any]) -> Vector:
    """Sum each row times its factor, in order and one row at a time."""
    total = np.zeros(())
    for row, factor in zip(rows, factors, strict=True):
        if not total.ndim:
            total = np.zeros(np.shape(row))
        for block in blocks(len(total)):
            total[block] += np.multiply(row[block], factor, dtype=np.float64)
    return total


def gram(updates: Updates, offset: Vector | None = None) -> NDArray[np.float64]:
    """Return every pair's inner product, after adding `offset` to each row."""
    products = np.zeros((len(updates), len(updates)))
    for part in columns(updates):
        block = updates[:, part].astype(np.float64) + (0 if offset is None else offset[part])
        products += block @ block.T
    return products


def squared_distances(updates: Updates) -> NDArray[np.float64]:
    products = gram(updates)
    squares = products.diagonal()
    return np.maximum(squares[:, np.newaxis] + squares - 2 * products, 0)


def distance_noise(updates: Updates) -> Vector:
    """Return, for each row, the most that rounding can make of its squared distance to a copy of itself."""
    return np.asarray(1e-12 * norms(updates) ** 2)


def cosines(products: NDArray[np.float64]) -> NDArray[np.float64]:
    """Turn inner products into cosines. A row of zeros is at right angles to all."""
    lengths = np.sqrt(products.diagonal())
    lengths[lengths == 0] = 1
    return np.asarray(np.clip(products / np.outer(lengths, lengths), -1, 1))


def shrinkage(lengths: Any, bound: float) -> Vector:
    """Return the factors that bring these lengths within `bound`."""
    return np.asarray(np.divide(bound, lengths, out=np.ones(np.shape(lengths)), where=np.greater(lengths, bound)))


def clip_rows(updates: Updates, lengths: Vector, bound: float) -> Updates:
    for row, factor in zip(updates, shrinkage(lengths, bound), strict=True):
        np.multiply(row, factor, dtype=np.float64, out=row)
    return updates


def gaussian(rng: np.random.Generator, std: float, size: int) -> Vector:
    """Draw Gaussian noise from NumPy's frozen sampler, so that an auditor with another NumPy draws the same."""
    return std * np.random.RandomState(rng.bit_generator).standard_normal(size)


def mean_of(updates: Updates, kept: NDArray[np.bool_], factors: Vector | None = None) -> Vector:
    """Average the `kept` rows, each times its factor. Of none, the mean is zero."""
    rows = np.flatnonzero(kept)
    if not rows.size:
        return np.zeros(updates.shape[1])
    return combine((updates[row] for row in rows), np.ones(rows.size) if factors is None else factors[rows]) / rows.size


def unforeseen(context: RuleContext) -> np.random.RandomState:
    """Return a frozen sampler that follows from `context.rng` and the digests of the round's models.

    The task's seed is public, so a client could fit its update to whatever is drawn from that alone.
    """
    digests = "".join(record.sha256 for record in context.records).encode()
    seed = hashlib.sha256(context.rng.bit_generator.random_raw(4).astype("<u8").tobytes() + digests).digest()
    return np.random.RandomState(np.frombuffer(seed, "<u4"))
