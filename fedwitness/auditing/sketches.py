"""Reduces an update to about a thousand numbers, which keep its length and its angles to within a few per cent."""

import numpy as np
from numpy.typing import NDArray

# A prime, so that no layer's rows line up with it.
SIZE = 1021


class Sketcher:
    """A count sketch: the coordinates get fixed random signs, and are summed in `SIZE` buckets."""

    def __init__(self) -> None:
        self._signs = np.zeros(0, np.int8)

    def __call__(self, vector: NDArray[np.floating]) -> NDArray[np.float64]:
        if len(self._signs) != len(vector):
            self._signs = 2 * np.random.default_rng(0).integers(2, size=len(vector), dtype=np.int8) - 1
        signed, whole = vector * self._signs, len(vector) - len(vector) % SIZE
        sketch: NDArray[np.float64] = signed[:whole].reshape(-1, SIZE).sum(axis=0, dtype=np.float64)
        sketch[: len(vector) - whole] += signed[whole:]
        return sketch
