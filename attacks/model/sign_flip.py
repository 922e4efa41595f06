from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class SignFlip(Attack):
    """A client sends its own update the wrong way round, times `factor`.

    Source: Li et al., "RSA: Byzantine-Robust Stochastic Aggregation Methods", 2019.
    """

    factor: Annotated[float, Field(gt=0)] = 1.0

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        return {name: -self.factor * delta for name, delta in update.items()}
