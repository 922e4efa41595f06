"""One step of a client's optimizer in PyTorch, with weight decay and an algorithm's correction."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from .engine import Correction, Hyperparameters
from .torch_state import as_tensor

Parameters = Mapping[str, torch.Tensor]
# Takes a step on each parameter for which it is given a gradient, by name.
Optimizer = Callable[[Parameters], None]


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
        # By torch.optim's functions, since the first of its classes costs each process a second of imports.
        self._optimizer: Optimizer | None = None
        if settings.optimizer == "adam":
            self._optimizer = _Adam(self._stepped, settings)
        elif settings.momentum:
            self._optimizer = _Momentum(self._stepped, settings)
        if self._optimizer and not (settings.learning_rate >= 0 and settings.momentum >= 0):
            raise ValueError("with adam or momentum, neither learning_rate nor momentum may be negative")

    def descend(self, loss: torch.Tensor) -> None:
        """Take one step down a batch's loss."""
        values = list(self._parameters.values())
        # A copied TorchScript module's parameters are no leaves, so `backward` would give them no gradient.
        if self._optimizer is None or not all(value.is_leaf for value in values):
            self.apply(torch.autograd.grad(loss, values, allow_unused=True))
            return
        for value in values:
            value.grad = None
        torch.autograd.backward(loss)
        self.apply([value.grad for value in values])
        for value in values:
            value.grad = None  # Or the module would hold them until its next client.

    def apply(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Take one step against these gradients, which are in the order of the parameters."""
        with torch.no_grad():
            named = {}
            for (name, value), gradient in zip(self._stepped.items(), gradients, strict=True):
                if gradient is not None and gradient.dtype != value.dtype:
                    gradient = gradient.to(value)
                if self._adjust:
                    gradient = self._adjust(name, gradient)
                if gradient is not None and self._optimizer is None:
                    value.add_(gradient, alpha=-self._rate)
                elif gradient is not None:
                    named[name] = gradient
            if self._optimizer and named:
                self._optimizer(named)
            for name, value in self._copies.items():
                self._parameters[name].copy_(value)


class _Momentum:
    """The steps of `torch.optim.SGD`."""

    def __init__(self, parameters: Parameters, settings: Hyperparameters) -> None:
        self._parameters = parameters
        self._settings = settings
        self._velocities: dict[str, torch.Tensor | None] = {}

    def __call__(self, gradients: Parameters) -> None:
        velocities = [self._velocities.get(name) for name in gradients]
        sgd(
            [self._parameters[name] for name in gradients],
            list(gradients.values()),
            velocities,
            has_sparse_grad=any(gradient.is_sparse for gradient in gradients.values()),
            lr=self._settings.learning_rate,
            momentum=self._settings.momentum,
            weight_decay=0,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
        self._velocities.update(zip(gradients, velocities, strict=True))


class _Adam:
    """The steps of `torch.optim.Adam`, with its defaults."""

    def __init__(self, parameters: Parameters, settings: Hyperparameters) -> None:
        self._parameters = parameters
        self._rate = settings.learning_rate
        # The means of the gradient and of its square, and the number of steps.
        self._states: dict[str, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}

    def __call__(self, gradients: Parameters) -> None:
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise RuntimeError("Adam does not support sparse gradients")
        for name in gradients.keys() - self._states.keys():
            value = self._parameters[name]
            self._states[name] = torch.zeros_like(value), torch.zeros_like(value), torch.tensor(0.0, device="cpu")
        means, squares, steps = map(list, zip(*(self._states[name] for name in gradients), strict=True))
        adam(
            [self._parameters[name] for name in gradients],
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            lr=self._rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )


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
