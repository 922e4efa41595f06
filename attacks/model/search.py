"""Searches for the strength at which an attack moves the task's aggregate furthest."""

from collections.abc import Callable

import numpy as np

from ..base import CollusionContext
from .vectors import Matrix, as_vector, shaped_like

_GRID = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 10.0, 30.0, 100.0, 1000.0)
_REFINEMENTS = 14
# A gain below this share is rounding. On a plateau, as under the median, the weakest attack is then kept.
_GAIN = 1e-6


def best_strength(craft: Callable[[float], Matrix], benign_mean: Matrix, context: CollusionContext) -> float:
    """Return the strength whose update, sent by all colluders, takes the aggregate furthest from the benign mean."""
    colluders, shapes = (
        context.colluders,
        {t.name: context.global_model[t.name] for t in context.tensors if not t.buffer},
    )

    def distance(strength: float) -> float:
        trial = context.rules.aggregate(dict.fromkeys(colluders, shaped_like(shapes, craft(strength))))
        return float(np.linalg.norm(as_vector(trial.update) - benign_mean))

    strength = maximise(distance)
    context.note("strength", context.node_id, f"{strength:.6g}")
    return strength


def maximise(value_of: Callable[[float], float]) -> float:
    """Return the best strength on a coarse grid, refined by halving the wider gap beside it.

    A filter makes the value rise and then drop at once, so the search assumes no smoothness.
    """
    values = [value_of(strength) for strength in _GRID]
    place = 0
    for n, value in enumerate(values):
        place = n if value > values[place] * (1 + _GAIN) else place
    low, best, high, most = _GRID[max(place - 1, 0)], _GRID[place], _GRID[min(place + 1, len(_GRID) - 1)], values[place]
    for _ in range(_REFINEMENTS):
        middle = (best + (high if high - best >= best - low else low)) / 2
        if (value := value_of(middle)) > most * (1 + _GAIN):
            low, high = (best, high) if middle > best else (low, best)
            best, most = middle, value
        else:
            low, high = (low, middle) if middle > best else (middle, high)
    return best
