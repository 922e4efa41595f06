"""Reduces an update to about a thousand numbers, which keep its length and its angles to within a few per cent."""

import math

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.weights import blocks

# A prime, so that no layer's rows line up with it.
SIZE = 1021
_ROWS_AT_ONCE = 64


class Sketcher:
    """A count sketch: the coordinates get fixed random signs, and are summed in `SIZE` buckets."""

    def __init__(self) -> None:
        self._signs = np.zeros(0, np.int8)

    def __call__(self, vector: NDArray[np.floating]) -> NDArray[np.float64]:
        if len(self._signs) != len(vector):
            self._signs = np.random.default_rng(0).integers(2, size=len(vector), dtype=np.int8)
            self._signs *= 2
            self._signs -= 1
        sketch = np.zeros(SIZE)
        for block in blocks(len(vector), _ROWS_AT_ONCE * SIZE):
            # The sum so far is the first row, so the order of the additions does not depend on the blocks.
            rows = np.zeros((1 + math.ceil((block.stop - block.start) / SIZE), SIZE))
            rows[0] = sketch
            rows[1:].reshape(-1)[: block.stop - block.start] = vector[block] * self._signs[block]
            sketch = rows.sum(axis=0)
        return sketch
