from dataclasses import dataclass

import numpy as np

from fedwitness.fl_nodes.weights import Weights, is_float

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class PoisonBuffers(Attack):
    """A client sends an honest update, and adds `shift` to the buffers, such as BatchNorm's statistics."""

    shift: float = 1000.0

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        buffers = (t for t in context.tensors if t.buffer and not t.frozen_sha256 and is_float(t.dtype))
        return update | {tensor.name: np.full(tensor.shape, self.shift) for tensor in buffers}
