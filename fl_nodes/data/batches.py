"""Brings inputs, in the layouts in which people save them, into the shape that a task takes."""

import math
from typing import Any

from numpy.typing import NDArray


def as_batch(x: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Add the axis of samples if it is missing, and put an image's channels first."""
    layouts = [shape]
    if len(shape) == 3 and shape[0] == 1:
        layouts += [(*shape[1:], 1), shape[1:], (math.prod(shape),)]
    for layout in layouts:
        if layout in (x.shape, x.shape[1:]):
            return x.reshape(-1, *shape)
    if len(shape) == 3 and (last := (*shape[1:], shape[0])) in (x.shape, x.shape[1:]):
        return x.reshape(-1, *last).transpose(0, 3, 1, 2)
    is_flat = len(shape) > 1 and x.shape[-1:] == (math.prod(shape),)
    advice = " In a flat row, the order of the axes cannot be told." if is_flat else ""
    raise ValueError(f"x has the shape {x.shape}, and one input of the task has the shape {shape}.{advice}")
