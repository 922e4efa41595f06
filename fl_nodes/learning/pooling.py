"""Adaptive pooling whose backward pass is deterministic on a GPU. PyTorch's own adds atomically, in any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_AVERAGES = {getattr(functional, f"adaptive_avg_pool{axes}d"): axes for axes in (1, 2, 3)}
_MAXIMA = {getattr(functional, f"adaptive_max_pool{axes}d"): axes for axes in (1, 2, 3)}


class DeterministicPooling(TorchFunctionMode):
    """While entered, replaces each adaptive pooling that a gradient will pass through, as a layer or a function."""

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if axes := _AVERAGES.get(func) or _MAXIMA.get(func):
            given = dict(zip(("input", "output_size"), args, strict=False)) | kwargs
            inputs, size = given["input"], given["output_size"]
            sizes = size if isinstance(size, Sequence) else [size] * axes
            # PyTorch takes a plain mean for an average of everything.
            is_global_mean = func in _AVERAGES and all(side == 1 for side in sizes)
            if inputs.requires_grad and not is_global_mean:
                self.was_needed = True
                return _average(inputs, sizes) if func in _AVERAGES else _maximum(inputs, size, axes)
        return func(*args, **kwargs)


def _average(inputs: torch.Tensor, sizes: Sequence[int | None]) -> torch.Tensor:
    """Pool by averages, with a matrix product for each axis."""
    for axis, size in enumerate(sizes, -len(sizes)):
        length = inputs.shape[axis]
        if size not in (None, length):
            places, windows = torch.arange(length)[:, None], torch.arange(size)
            # Window n runs from floor(n * length / size) to ceil((n + 1) * length / size).
            is_inside = ((places + 1) * size > windows * length) & (places * size < (windows + 1) * length)
            means = (is_inside.double() / is_inside.sum(dim=0)).to(inputs)
            inputs = (inputs.movedim(axis, -1) @ means).movedim(-1, axis)
    return inputs.contiguous()


def _maximum(inputs: torch.Tensor, size: Any, axes: int) -> torch.Tensor:
    """Pool by maxima. PyTorch finds their places, and `gather` carries the gradient."""
    _, places = getattr(functional, f"adaptive_max_pool{axes}d")(inputs.detach(), size, return_indices=True)
    return gathered(inputs, places, axes)


def gathered(inputs: torch.Tensor, places: torch.Tensor, axes: int) -> torch.Tensor:
    """Pick the values at the places that a max pooling over the last `axes` has found."""
    return inputs.flatten(-axes).gather(-1, places.flatten(-axes)).reshape(places.shape)
