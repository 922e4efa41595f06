"""Max pooling of images on a CPU, with the bits of PyTorch's own in a fraction of its time.

PyTorch's kernel is vectorised only over channels that are stored last, and it always notes where each maximum lay.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .layers import halved
from .pooling import gathered

_ARGUMENTS = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
# With fewer, there is too little to vectorise over.
_FEWEST_CHANNELS = 5


class FastMaxPooling(TorchFunctionMode):
    """While entered, replaces each `max_pool2d` that it can do faster, as a layer or a function.

    Results and gradients also keep their layout in memory, by which the next operations choose their kernels.
    """

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.max_pool2d or func is torch.max_pool2d:
            window = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            if (pooled := _pooled(window.pop("input"), window)) is not None:
                self.was_needed = True
                return pooled
        return func(*args, **kwargs)


def _pooled(inputs: torch.Tensor, window: dict[str, Any]) -> torch.Tensor | None:
    """Pool the images, or return None where PyTorch's own kernel is as good."""
    is_plain = type(inputs) is torch.Tensor and inputs.is_cpu and inputs.dtype == torch.float32 and inputs.ndim == 4
    if window.pop("return_indices", False) or not is_plain:
        return None
    is_channels_first = inputs.is_contiguous()
    if is_channels_first == inputs.is_contiguous(memory_format=torch.channels_last):
        return None
    if not inputs.requires_grad and _halves(window) and min(inputs.shape[2:]) >= 4:
        return halved(inputs)
    if not is_channels_first or inputs.shape[1] < _FEWEST_CHANNELS:
        return None
    by_pixel = inputs.detach().contiguous(memory_format=torch.channels_last)
    _, places = functional.max_pool2d(by_pixel, **window, return_indices=True)
    return gathered(inputs, places.contiguous(), 2)


def _halves(window: dict[str, Any]) -> bool:
    def is_all(value: Any, side: int) -> bool:
        return value in (side, (side, side), [side, side])

    return (
        is_all(window["kernel_size"], 2)
        and is_all(window.get("stride") or 2, 2)
        and is_all(window.get("padding", 0), 0)
        and is_all(window.get("dilation", 1), 1)
        and not window.get("ceil_mode")
    )
