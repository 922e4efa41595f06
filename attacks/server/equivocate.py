from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Equivocate(Attack):
    """The server signs one global model, and hands each victim another, with noise of the deviation `std`."""

    std: Annotated[float, Field(gt=0)] = 0.01

    def attack_serve_global(self, weights: Weights, context: NodeContext) -> Weights:
        return {name: values + context.rng.normal(0, self.std, values.shape) for name, values in weights.items()}
