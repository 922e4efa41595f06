from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Noise(Attack):
    """A client adds Gaussian noise of the deviation `std` to each coordinate of its update.

    The paper's attackers send the noise alone.

    Source: Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent", 2017.
    """

    std: Annotated[float, Field(ge=0)] = 1.0

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        return {name: delta + context.rng.normal(0, self.std, delta.shape) for name, delta in update.items()}
