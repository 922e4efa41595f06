"""The server's optimisers, which turn a round's update into the step of the global model."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..defenses.base import Vector


class ServerOptimizer:
    """Returns the direction of the step. The server multiplies it by `server.learning_rate`."""

    #: Whether it uses `state`. Assumed of any that is not built in.
    remembers: ClassVar[bool] = True
    #: The server's learning rate, unless the scenario gives one.
    default_learning_rate: ClassVar[float] = 1.0

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        """`state` lasts the whole run. A round that is skipped makes no call."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sgd(ServerOptimizer):
    """Steps along the round's update."""

    remembers = False

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        return update


OPTIMIZERS = {"sgd": Sgd}
