from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.weights import Weights

from ..base import CollusionContext
from ..known_round import pooled
from .evasion import Evasive, longest_step, unit, without_output_layer
from .vectors import as_vector

_MOST_SAMPLES = 512


@dataclass(frozen=True)
class EvasivePoison(Evasive):
    """Colluders raise the next model's loss as far as they can while the audit and `localize` suspect nobody.

    Each adds one common direction to its honest update, as far as the audit lets pass. The direction is the sum of
    `steps` gradients of the loss on their own samples, each taken at the aggregate that the one before would give.
    They try it with and without the output layer, where `localize` looks, and send what gives the highest loss.
    It needs a PyTorch model.
    """

    needs_torch = True
    steps: Annotated[int, Field(ge=1, le=100)] = 4

    def attack_together(self, updates: dict[str, Weights], context: CollusionContext) -> dict[str, Weights]:
        samples = pooled(context.samples)
        if not len(samples := samples[context.rng.permutation(len(samples))[:_MOST_SAMPLES]]):
            return updates
        tried = (one for everywhere in (False, True) for one in self._ascent(updates, samples, everywhere, context))
        return max(tried, key=lambda one: one[0])[1]

    def _ascent(
        self, honest: dict[str, Weights], samples: Samples, everywhere: bool, context: CollusionContext
    ) -> Iterator[tuple[float, dict[str, Weights]]]:
        """Yield the loss and the updates after each step."""
        aggregate, length = context.rules.aggregate(honest).update, longest_step(honest, context)
        direction = np.zeros(len(as_vector(aggregate)))
        for _ in range(self.steps):
            gradient = context.model.gradients(samples, aggregate)
            direction += unit(as_vector(gradient if everywhere else without_output_layer(gradient, context)))
            crafted = self.furthest(honest, dict.fromkeys(honest, length * unit(direction)), context)
            aggregate = context.rules.aggregate(crafted).update
            yield context.model.evaluate(samples, aggregate).loss or 0.0, crafted
