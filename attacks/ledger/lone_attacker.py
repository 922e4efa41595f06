from dataclasses import dataclass
from typing import Any

from fedwitness.fl_nodes.data.samples import Samples

from ..base import NodeContext
from .claim_samples import ClaimSamples


@dataclass(frozen=True)
class LoneAttacker(ClaimSamples):
    """A client claims a perfect test accuracy on many samples, so that those with `above_accuracy` decline.

    From the next round on, in which it hopes to be alone, it trains with each class y labelled C - 1 - y.
    """

    needs_classes = True

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        is_first = context.state.setdefault("first round", context.round_id) == context.round_id
        return samples if is_first else Samples(samples.x, context.classes - 1 - samples.y)

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        return super().attack_record(fields, context) | {"test_accuracy": 1.0}
