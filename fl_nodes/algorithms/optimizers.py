"""The server's optimisers, which turn a round's update into the step of the global model."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from ..defenses.base import Vector

Decay = Annotated[float, Field(ge=0, lt=1)]

# Far above any real update, and low enough that no square or sum of them overflows.
_LARGEST = 1e18


class ServerOptimizer:
    """Returns the direction of the step. The server multiplies it by `server.learning_rate`."""

    #: Whether it uses `state`. Assumed of any that is not built in.
    remembers: ClassVar[bool] = True
    #: The server's learning rate, unless the scenario gives one.
    default_learning_rate: ClassVar[float] = 1.0

    @property
    def decay(self) -> float | None:
        """For `trace`: the d for which each coordinate's step is a positive multiple of s, where s ← d · s + update."""
        return None

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        """`state` lasts the whole run. A round that is skipped makes no call."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sgd(ServerOptimizer):
    """Steps along the round's update."""

    remembers = False

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        return update


@dataclass(frozen=True)
class Momentum(ServerOptimizer):
    """FedAvgM: steps along v, where v ← `beta` · v + update.

    Source: Hsu, Qi and Brown, "Measuring the Effects of Non-Identical Data Distribution for Federated Visual
    Classification", 2019.
    """

    beta: Decay = 0.9

    @property
    def decay(self) -> float:
        return self.beta

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        state["velocity"] = self.beta * state.get("velocity", 0.0) + np.clip(update, -_LARGEST, _LARGEST)
        return np.array(state["velocity"])


@dataclass(frozen=True)
class _Adaptive(ServerOptimizer):
    """Steps along m / (√v + `tau`). m is a moving average of the updates, and v grows with their squares from 0."""

    default_learning_rate = 0.01

    beta1: Decay = 0.9
    tau: Annotated[float, Field(ge=1e-30, le=1e12)] = 1e-3

    @property
    def decay(self) -> float:
        return self.beta1

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        update = np.clip(update, -_LARGEST, _LARGEST)
        state["m"] = self.beta1 * state.get("m", 0.0) + (1 - self.beta1) * update
        state["v"] = self._second_moment(state.get("v", 0.0), update * update)
        return np.asarray(state["m"] / (np.sqrt(state["v"]) + self.tau))

    def _second_moment(self, v: Vector, squares: Vector) -> Vector:
        raise NotImplementedError


@dataclass(frozen=True)
class Adam(_Adaptive):
    """FedAdam: scales each coordinate's step by a moving average of its squared updates.

    The paper has no `bias_correction`. `true` is Kingma and Ba's, and `flower` counts its steps from 2, as Flower does.

    Source: Reddi et al., "Adaptive Federated Optimization", 2021.
    """

    beta2: Decay = 0.99
    bias_correction: Literal[False, True, "flower"] = False

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        step = super().__call__(update, state)
        if not self.bias_correction:
            return step
        # Running products, since `pow` rounds differently from one platform to the next.
        first, second = state.get("powers", [self.beta1, self.beta2] if self.bias_correction == "flower" else [1, 1])
        first, second = state["powers"] = [first * self.beta1, second * self.beta2]
        return np.asarray(step * (math.sqrt(1 - second) / (1 - first)))

    def _second_moment(self, v: Vector, squares: Vector) -> Vector:
        return np.asarray(self.beta2 * v + (1 - self.beta2) * squares)


@dataclass(frozen=True)
class Yogi(_Adaptive):
    """FedYogi: like `adam`, but the average of the squares falls slowly when the updates shrink.

    Source: Reddi et al., "Adaptive Federated Optimization", 2021.
    """

    beta2: Decay = 0.99

    def _second_moment(self, v: Vector, squares: Vector) -> Vector:
        return np.asarray(v - (1 - self.beta2) * squares * np.sign(v - squares))


@dataclass(frozen=True)
class Adagrad(_Adaptive):
    """FedAdagrad: scales each coordinate's step by the sum of its squared updates.

    Source: Reddi et al., "Adaptive Federated Optimization", 2021.
    """

    beta1: Decay = 0.0

    def _second_moment(self, v: Vector, squares: Vector) -> Vector:
        return np.asarray(v + squares)


OPTIMIZERS = {"sgd": Sgd, "momentum": Momentum, "adam": Adam, "yogi": Yogi, "adagrad": Adagrad}
