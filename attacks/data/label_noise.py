from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class LabelNoise(Attack):
    """A client trains with a share `rate` of its labels wrong.

    Each of those becomes one of the other classes, at random. The same labels stay wrong in the same
    way for the whole attack, as in a badly labelled data set.

    Source: Gill, Anwar and Gulzar, "FedDebug: Systematic Debugging for Federated Learning Applications", 2023.
    """

    needs_classes = True
    rate: Annotated[float, Field(ge=0, le=1)] = 0.5

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        if context.state.get("size") != len(samples):
            chosen = context.rng.choice(len(samples), round(self.rate * len(samples)), replace=False)
            shifts = context.rng.integers(1, context.classes, len(chosen))
            context.state.update(size=len(samples), chosen=chosen, shifts=shifts)
        samples.y[context.state["chosen"]] += context.state["shifts"]
        return Samples(samples.x, samples.y % context.classes)
