from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.learning.engine import Loss
from fedwitness.fl_nodes.weights import Weights

from ..base import TrainingContext
from ..data.backdoor import PixelTrigger
from ..model_access import ModelAccess
from .vectors import as_vector


@dataclass(frozen=True)
class ConstrainAndScale(PixelTrigger):
    """A backdoor that is trained to stay near the global model, and is then scaled up as far as a bound allows.

    It trains for `epochs` on `alpha` * the task's loss + (1 - `alpha`) * the Euclidean distance from the global model.
    The update is multiplied by `factor`, or by less if it would be longer than `max_norm`, as in the paper's
    train-and-scale. By default that bound is the length of the client's honest update. There is no early stop.

    Source: Bagdasaryan et al., "How To Backdoor Federated Learning", 2020.
    """

    needs_torch = True
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.7
    epochs: Annotated[int, Field(ge=1, le=10_000)] = 5
    factor: Annotated[float, Field(gt=0)] = 10.0
    max_norm: Annotated[float, Field(gt=0)] | None = None

    def attack_training(self, samples: Samples, context: TrainingContext) -> Weights:
        poisoned = self.poisoned(samples, self.trigger(*samples.x.shape[2:]), context.rng)
        bound = self.max_norm or _length(context.train(samples))
        settings = replace(context.hyperparameters, epochs=self.epochs, steps=None)
        update = context.train(poisoned, settings, loss=self.constrained_loss(context.model))
        # A little below the bound, since the server measures the update after the model is rounded.
        length, bound = _length(update), 0.999 * bound
        factor = bound / length if self.factor * length > bound else self.factor
        return {name: factor * delta for name, delta in update.items()}

    def constrained_loss(self, model: ModelAccess) -> Loss:
        import torch

        centre = {name: value.detach() for name, value in model.module().named_parameters() if value.requires_grad}

        def loss(module: Any, x: Any, y: Any) -> Any:
            now = dict(module.named_parameters())
            lengths = torch.stack([(now[name] - value).float().norm() for name, value in centre.items()])
            return self.alpha * model.loss(module, x, y) + (1 - self.alpha) * lengths.norm()

        return loss


def _length(update: Weights) -> float:
    return float(np.sqrt(np.square(as_vector(update), dtype=np.float64).sum()))
