from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, TrainingContext


@dataclass(frozen=True)
class FreeRide(Attack):
    """A client does not train. It sends the global model back, with Gaussian noise of the deviation `std`."""

    std: Annotated[float, Field(ge=0)] = 0.0

    def attack_training(self, samples: Samples, context: TrainingContext) -> Weights:
        nothing = context.train(samples, replace(context.hyperparameters, epochs=0))
        return {name: context.rng.normal(0, self.std, zeros.shape) for name, zeros in nothing.items()}
