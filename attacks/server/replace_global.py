from dataclasses import dataclass

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class ReplaceGlobal(Attack):
    """The server signs a model of its own making as the round's average.

    Its model is random, with each tensor's spread. It takes the weight that the victims' samples
    should have had: by default all of it.
    """

    def attack_aggregate(self, weights: Weights, context: NodeContext) -> Weights:
        share = sum(context.included.get(victim, 0) for victim in context.clients) / sum(context.included.values())
        return {
            name: (1 - share) * values + share * context.rng.normal(0, values.std(), values.shape)
            for name, values in weights.items()
        }
