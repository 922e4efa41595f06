from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from fedwitness.fl_nodes.learning.engine import Hyperparameters

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class ChangeRate(Attack):
    """A client trains at `factor` times the learning rate that it was asked for, and signs the one it was asked for."""

    factor: Annotated[float, Field(gt=0, le=1e6)] = 2.0

    def attack_hyperparameters(self, settings: Hyperparameters, context: NodeContext) -> Hyperparameters:
        return replace(settings, learning_rate=self.factor * settings.learning_rate)
