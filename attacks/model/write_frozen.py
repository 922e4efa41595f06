from dataclasses import dataclass

import numpy as np

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class WriteFrozen(Attack):
    """A client sends every frozen tensor with its model, filled with `shift`. No rule on updates would read them."""

    works_on_sums = False  # A masked vector has no place for them.
    shift: float = -100.0

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        # Tasks of the first release list their frozen tensors among the others.
        frozen = (tensor for tensor in (*context.tensors, *context.frozen) if tensor.frozen_sha256)
        return update | {tensor.name: np.full(tensor.shape, self.shift) for tensor in frozen}
