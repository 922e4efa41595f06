"""Recovers the logits of a PyTorch model that ends in a softmax or a sigmoid."""

from collections import deque
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ACTIVATIONS = {"softmax", "sigmoid", "special_softmax", "special_expit"}
_KEEP_VALUES = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "__getitem__"),
    *("float", "double", "to", "type", "contiguous", "clone"),
}


class ActivationRecorder(TorchFunctionMode):
    """While entered, notes the last few activations' inputs, and follows their results through casts and views."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=16)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if args and name in _ACTIVATIONS:
            self._calls.append((result, args[0]))
        elif args and name in _KEEP_VALUES and (logits := self._input_of(args[0])) is not None:
            self._calls.append((result, logits))
        return result

    def logits_behind(self, scores: torch.Tensor) -> torch.Tensor | None:
        logits = self._input_of(scores)
        return logits.reshape(scores.shape) if logits is not None and logits.numel() == scores.numel() else None

    def _input_of(self, activated: object) -> torch.Tensor | None:
        return next((logits for result, logits in self._calls if result is activated), None)
