"""One step of a client's optimizer in PyTorch, with weight decay and an algorithm's correction."""

from collections.abc import Callable, Mapping

import torch

from .engine import Correction, Hyperparameters
from .torch_state import as_tensor

Parameters = Mapping[str, torch.nn.Parameter]


def stepper(
    parameters: Parameters, settings: Hyperparameters, correction: Correction | None
) -> Callable[[torch.Tensor], None]:
    """Return a function that takes one step down a batch's loss."""
    values, rate = list(parameters.values()), settings.learning_rate
    adjust = _Adjustment(parameters, settings.weight_decay, correction) if correction or settings.weight_decay else None

    def by_hand(loss: torch.Tensor) -> None:
        gradients = torch.autograd.grad(loss, values, allow_unused=True)
        with torch.no_grad():
            for (name, parameter), found in zip(parameters.items(), gradients, strict=True):
                if (gradient := adjust(name, found) if adjust else found) is not None:
                    parameter.add_(gradient, alpha=-rate)

    if settings.optimizer == "sgd" and not settings.momentum:
        return by_hand  # The first call into torch.optim costs each process a second of imports.
    is_adam = settings.optimizer == "adam"
    optimizer = torch.optim.Adam(values, rate) if is_adam else torch.optim.SGD(values, rate, settings.momentum)

    def by_optimizer(loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        if adjust:
            with torch.no_grad():
                for name, parameter in parameters.items():
                    parameter.grad = adjust(name, parameter.grad)
        optimizer.step()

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
