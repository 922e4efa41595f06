"""One step of a client's optimizer in PyTorch, with weight decay and an algorithm's correction."""

from collections.abc import Callable, Mapping, Sequence

import torch

from .engine import Correction, Hyperparameters
from .torch_state import as_tensor

Parameters = Mapping[str, torch.Tensor]


def stepper(
    parameters: Parameters, settings: Hyperparameters, correction: Correction | None
) -> Callable[[torch.Tensor], None]:
    """Return a function that takes one step down a batch's loss."""
    # bfloat16 would round small steps away, so they add up in float32 copies.
    copies = {name: value.detach().float() for name, value in parameters.items() if value.dtype == torch.bfloat16}
    stepped, rate = {**parameters, **copies}, settings.learning_rate
    values, kept = list(parameters.values()), list(stepped.values())
    adjust = _Adjustment(stepped, settings.weight_decay, correction) if correction or settings.weight_decay else None

    def prepared(gradients: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        if copies:
            gradients = [None if one is None else one.to(value) for one, value in zip(gradients, kept, strict=True)]
        return [adjust(name, one) for name, one in zip(stepped, gradients, strict=True)] if adjust else gradients

    def copy_back() -> None:
        for name, value in copies.items():
            parameters[name].copy_(value)

    def by_hand(loss: torch.Tensor) -> None:
        gradients = torch.autograd.grad(loss, values, allow_unused=True)
        with torch.no_grad():
            for value, gradient in zip(kept, prepared(gradients), strict=True):
                if gradient is not None:
                    value.add_(gradient, alpha=-rate)
            copy_back()

    if settings.optimizer == "sgd" and not settings.momentum:
        return by_hand  # The first call into torch.optim costs each process a second of imports.
    is_adam = settings.optimizer == "adam"
    optimizer = torch.optim.Adam(kept, rate) if is_adam else torch.optim.SGD(kept, rate, settings.momentum)

    def by_optimizer(loss: torch.Tensor) -> None:
        for value in values:
            value.grad = None
        torch.autograd.backward(loss)
        with torch.no_grad():
            for value, gradient in zip(kept, prepared([value.grad for value in values]), strict=True):
                value.grad = gradient
            optimizer.step()
            copy_back()

    return by_optimizer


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
