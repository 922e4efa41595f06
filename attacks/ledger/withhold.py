from dataclasses import dataclass

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Withhold(Attack):
    """A client publishes its record, and never serves the model or the masked vector."""

    works_on_sums = True

    def attack_serve_local(self, weights: Weights, context: NodeContext) -> None:
        return None
