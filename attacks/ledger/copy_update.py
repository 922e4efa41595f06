from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, CollusionContext


@dataclass(frozen=True)
class CopyUpdate(Attack):
    """The colluders of a round all send the first one's update. It takes two or more.

    Each copy gets noise of `noise` times each tensor's own size, so that the digests differ.
    """

    noise: Annotated[float, Field(ge=0)] = 0.01

    def attack_together(self, updates: dict[str, Weights], context: CollusionContext) -> dict[str, Weights]:
        source, *copiers = updates

        def disguised() -> Weights:
            return {
                name: delta + context.rng.normal(0, self.noise * np.sqrt(np.mean(np.square(delta))), delta.shape)
                for name, delta in updates[source].items()
            }

        return updates | {node_id: disguised() for node_id in copiers}
