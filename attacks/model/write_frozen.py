from dataclasses import dataclass

import numpy as np

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class WriteFrozen(Attack):
    """A client adds `shift` to every frozen tensor of the model, which no rule on updates reads."""

    shift: float = -100.0

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        return update | {t.name: np.full(t.shape, self.shift) for t in context.tensors if t.frozen_sha256}
