from dataclasses import dataclass

import numpy as np

from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class ScaleInputs(Attack):
    """A client trains on its inputs times `factor`. BatchNorm hides that from the update, but not from its buffers."""

    factor: float = 100.0

    def check(self, data: DataSet) -> None:
        if data.vocabulary:
            raise ValueError("it scales images or features, and this data is text")

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        return Samples(samples.x.astype(np.float32) * self.factor, samples.y)
