from dataclasses import dataclass

from fedwitness.fl_nodes.weights import Weights, is_float

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class NegativeVariance(Attack):
    """A client sends BatchNorm variances of -1000, whose square roots would turn every output into NaN."""

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        variances = (t.name for t in context.tensors if t.nonnegative and is_float(t.dtype))
        return update | {name: -1000 - context.global_model[name] for name in variances}
