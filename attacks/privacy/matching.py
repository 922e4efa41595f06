"""Matches recovered inputs with real records, for scoring."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The report shows this many pairs for an attack.
EXAMPLES = 8
_PAIRS_AT_ONCE = 2**22


def as_rows(inputs: NDArray[Any]) -> NDArray[np.float64]:
    """Flatten each input."""
    return np.asarray(inputs, np.float64).reshape(len(inputs), int(np.prod(np.shape(inputs)[1:])))


def nearest(rows: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return for each row the index of the closest of `others`, by Euclidean distance."""
    halves = np.einsum("ij,ij->i", others, others) / 2
    size = max(1, _PAIRS_AT_ONCE // len(others))
    parts = [(halves - rows[start : start + size] @ others.T).argmin(axis=1) for start in range(0, len(rows), size)]
    return np.concatenate(parts)


def unit_rows(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale each row to length 1. A row of zeros stays as it is."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(lengths > 0, lengths, 1))
