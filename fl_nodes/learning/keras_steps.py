"""A client's optimizer in Keras, with weight decay and an algorithm's correction."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from .engine import Correction, Hyperparameters

# Keras starts at 2**15 and skips steps until nothing overflows, which a fresh optimizer would repeat in each round.
_FIRST_LOSS_SCALE = 2.0**7


def optimizer_kind(settings: Hyperparameters, correction: Correction | None) -> tuple[str, float, bool, bool]:
    """What a compiled step depends on. All else is in variables, which `Stepper.reset` assigns."""
    return settings.optimizer, settings.momentum, bool(settings.weight_decay), correction is not None


class Stepper:
    """Holds `optimizer`, for the `trained` weights of a model."""

    def __init__(
        self, trained: Mapping[str, Any], settings: Hyperparameters, correction: Correction | None, scales_loss: bool
    ) -> None:
        self._trained = trained
        is_adam = settings.optimizer == "adam"
        base = keras.optimizers.Adam if is_adam else keras.optimizers.SGD
        self._is_adjusted = bool(correction or settings.weight_decay)
        if self._is_adjusted:
            base = type(f"Adjusted{base.__name__}", (_Adjusting, base), {"corrects": correction is not None})
        self.optimizer = self._inner = base() if is_adam else base(momentum=float(settings.momentum))
        if scales_loss:
            self.optimizer = keras.optimizers.LossScaleOptimizer(self._inner, _FIRST_LOSS_SCALE)
        if self._is_adjusted:
            self.optimizer.build(list(trained.values()))

    def reset(self, settings: Hyperparameters, correction: Correction | None) -> None:
        """Make the optimizer as new, with these settings."""
        for variable in self.optimizer.variables:
            first = _FIRST_LOSS_SCALE if variable.name == "dynamic_scale" else 0
            variable.assign(np.full(variable.shape, first, variable.dtype))
        self.optimizer.learning_rate.assign(settings.learning_rate)
        if self._is_adjusted:
            self._inner.decay_factor.assign(float(settings.weight_decay))
        if correction:
            correction.check({name: tuple(weight.shape) for name, weight in self._trained.items()})
            self._inner.proximal.assign(float(correction.proximal))
            for variables, given in (self._inner.centres, correction.centre), (self._inner.shifts, correction.shift):
                for name, variable in zip(self._trained, variables, strict=True):
                    if name in given:
                        variable.assign(np.asarray(given[name], variable.dtype))


class _Adjusting(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Adds the correction and the weight decay to each gradient. Keras's own weight decay bypasses the gradient."""

    corrects = False

    def build(self, variables: Any) -> None:
        if self.built:
            return
        super().build(variables)
        self.decay_factor, self.proximal = (self.add_variable((), name=name) for name in ("decay_factor", "proximal"))
        self.centres, self.shifts = (
            [self.add_variable_from_reference(variable, name) for variable in variables if self.corrects]
            for name in ("centre", "shift")
        )

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        variables = list(trainable_variables or self._trainable_variables)
        super().apply([self._adjusted(*pair) for pair in zip(grads, variables, strict=True)], variables)

    def _adjusted(self, gradient: Any, variable: Any) -> Any:
        if gradient is None and not self.corrects:
            return None  # As in torch.optim, a weight with no gradient does not decay.
        ops, values = keras.ops, keras.ops.convert_to_tensor(variable)
        added = ops.cast(self.decay_factor, values.dtype) * values
        if self.corrects:
            place = self._get_variable_index(variable)
            added += ops.cast(self.proximal, values.dtype) * (values - self.centres[place]) + self.shifts[place]
        return added if gradient is None else ops.convert_to_tensor(gradient, sparse=False) + added
