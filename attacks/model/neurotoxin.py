from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.weights import Weights

from ..base import TrainingContext
from ..data.backdoor import PixelTrigger
from .vectors import as_vector, shaped_like


@dataclass(frozen=True)
class Neurotoxin(PixelTrigger):
    """A backdoor that keeps off the share `avoid` of coordinates that honest training moves most, to last longer.

    Those are found by training on the client's clean data. The update is projected after each batch, and each
    batch starts its optimizer afresh, so it is the paper's projected descent for plain SGD.

    Source: Zhang et al., "Neurotoxin: Durable Backdoors in Federated Learning", 2022.
    """

    avoid: Annotated[float, Field(ge=0, lt=1)] = 0.01

    def attack_training(self, samples: Samples, context: TrainingContext) -> Weights:
        settings = context.hyperparameters
        update = context.train(samples)
        benign = np.abs(as_vector(update))
        is_free = np.ones(len(benign), bool)
        is_free[np.argsort(-benign, kind="stable")[: round(self.avoid * len(benign))]] = False
        free = shaped_like(update, is_free)

        poisoned = self.poisoned(samples, self.trigger(*samples.x.shape[2:]), context.rng)
        update = {name: np.zeros_like(delta) for name, delta in update.items()}
        for batch in settings.batches(len(poisoned), context.rng):
            stepped = context.train(poisoned[batch], replace(settings, epochs=1, steps=None), start=update)
            update = {name: delta * free[name] for name, delta in stepped.items()}
        return update
