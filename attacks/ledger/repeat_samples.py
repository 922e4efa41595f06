from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class RepeatSamples(Attack):
    """A client trains on only the share `keep` of its samples, repeated up to the count that it signs."""

    keep: Annotated[float, Field(gt=0, lt=1)] = 0.5

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        kept = context.rng.permutation(len(samples))[: max(1, round(self.keep * len(samples)))]
        return samples[np.resize(kept, len(samples))]
