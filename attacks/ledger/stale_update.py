from dataclasses import dataclass

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class StaleUpdate(Attack):
    """A client sends its first update in every later round, as if it came from that round's global model."""

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        first: Weights = context.state.setdefault("first", update)
        return first
