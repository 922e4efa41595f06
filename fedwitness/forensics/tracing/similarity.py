"""How alike inputs are to a model: whether training on one would move its answer to the other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.defenses.geometry import gram

from .margins import Margins

_SKETCH = 2**15


def kernels(margins: Margins, state: Vector, x: NDArray[Any], label: int) -> list[NDArray[np.float64]]:
    """Return the inner products of the inputs' gradients for a class and, unless they are tokens, of the inputs."""
    rng = np.random.default_rng(0)
    places = rng.integers(_SKETCH, size=len(state), dtype=np.int32)
    signs = rng.choice(np.array([-1, 1], np.int8), len(state))
    # A count sketch keeps inner products, in a size that does not grow with the model.
    sketches = (np.bincount(places, signs * row, _SKETCH) for row in margins.logit_gradients(state, x, label))
    of_gradients = gram(np.fromiter(sketches, np.dtype((np.float32, _SKETCH)), len(x)))
    return [of_gradients, gram(x.reshape(len(x), -1))] if x.dtype.kind == "f" else [of_gradients]
