"""One step of a client's optimizer in PyTorch, with weight decay and an algorithm's correction."""

from collections.abc import Mapping, Sequence

import torch

from .engine import Correction, Hyperparameters
from .torch_state import as_tensor

Parameters = Mapping[str, torch.Tensor]


class Stepper:
    """Takes the optimizer's steps on these parameters."""

    def __init__(self, parameters: Parameters, settings: Hyperparameters, correction: Correction | None) -> None:
        self._parameters = parameters
        # bfloat16 would round small steps away, so they add up in float32 copies.
        self._copies = {n: value.detach().float() for n, value in parameters.items() if value.dtype == torch.bfloat16}
        self._stepped = {**parameters, **self._copies}
        self._rate = settings.learning_rate
        is_adjusted = correction or settings.weight_decay
        self._adjust = _Adjustment(self._stepped, settings.weight_decay, correction) if is_adjusted else None
        # Plain SGD is done by hand, since the first call into torch.optim costs each process a second of imports.
        self._optimizer: torch.optim.Optimizer | None = None
        if settings.optimizer == "adam":
            self._optimizer = torch.optim.Adam(self._stepped.values(), self._rate)
        elif settings.momentum:
            self._optimizer = torch.optim.SGD(self._stepped.values(), self._rate, settings.momentum)

    def descend(self, loss: torch.Tensor) -> None:
        """Take one step down a batch's loss."""
        values = list(self._parameters.values())
        if self._optimizer is None:
            self.apply(torch.autograd.grad(loss, values, allow_unused=True))
            return
        for value in values:
            value.grad = None
        torch.autograd.backward(loss)
        self.apply([value.grad for value in values])

    def apply(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Take one step against these gradients, which are in the order of the parameters."""
        with torch.no_grad():
            for (name, value), gradient in zip(self._stepped.items(), gradients, strict=True):
                if gradient is not None and gradient.dtype != value.dtype:
                    gradient = gradient.to(value)
                if self._adjust:
                    gradient = self._adjust(name, gradient)
                if self._optimizer:
                    value.grad = gradient
                elif gradient is not None:
                    value.add_(gradient, alpha=-self._rate)
            if self._optimizer:
                self._optimizer.step()
            for name, value in self._copies.items():
                self._parameters[name].copy_(value)


class _Adjustment:
    """Adds the correction and the weight decay to a parameter's gradient."""

    def __init__(self, parameters: Parameters, weight_decay: float, correction: Correction | None) -> None:
        correction = correction or Correction()
        correction.check({name: tuple(parameter.shape) for name, parameter in parameters.items()})
        self._parameters = parameters
        self._weight_decay = weight_decay
        self._proximal = correction.proximal
        self._centre, self._shift = (
            {name: as_tensor(values).to(parameters[name]) for name, values in part.items()}
            for part in (correction.centre, correction.shift)
        )

    def __call__(self, name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        parameter = self._parameters[name]
        if gradient is None and not (self._proximal or name in self._shift):
            return None  # As in torch.optim, a parameter with no gradient does not decay.
        # Not in place: autograd may hand one tensor to several parameters.
        gradient = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        if self._proximal:
            gradient = gradient.add(parameter - self._centre[name], alpha=self._proximal)
        if name in self._shift:
            gradient = gradient + self._shift[name]
        return gradient.add(parameter, alpha=self._weight_decay) if self._weight_decay else gradient
