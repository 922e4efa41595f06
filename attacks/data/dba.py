from dataclasses import dataclass

import numpy as np

from fedwitness.fl_nodes.data.samples import Samples

from ..base import NodeContext
from .backdoor import Mask, PixelTrigger

_GAP = 2


@dataclass(frozen=True)
class DistributedBackdoor(PixelTrigger):
    """The trigger is four bars, and each client stamps only its own. Success is measured with all four.

    A bar is 1 by `size` pixels; they stand two by two in the top left corner, as in the paper's MNIST. With
    fewer than four clients, each has several. Add `scale` for the paper's single-shot attack.

    Source: Xie et al., "DBA: Distributed Backdoor Attacks against Federated Learning", 2020.
    """

    def trigger(self, height: int, width: int, bars: range = range(4)) -> Mask:
        mask = np.zeros((height, width), bool)
        for bar in bars:
            top, left = bar // 2 * (1 + _GAP), bar % 2 * (self.size + _GAP)
            mask[top : top + 1, left : left + self.size] = True
        return mask

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        own = range(context.clients.index(context.node_id) % 4, 4, len(context.clients))
        _, _, height, width = samples.x.shape
        return self.poisoned(samples, self.trigger(height, width, own), context.rng)
