from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class SkewWeights(Attack):
    """The server gives the victims' models `factor` times their due weight, under a rule that uses weights."""

    factor: Annotated[float, Field(gt=0, le=1e9)] = 0.1

    def attack_weights(self, factors: dict[str, float], context: NodeContext) -> dict[str, float]:
        return factors | {victim: self.factor * factors[victim] for victim in context.clients if victim in factors}
