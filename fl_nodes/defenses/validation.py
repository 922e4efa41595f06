"""Leaves out the updates whose models do worst on the server's own samples."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from .base import Defense, RuleContext, Updates, Vector, require
from .geometry import norms

# Stands in for the loss of a model that overflows, so that sums and differences stay finite.
_WORST = 1e300


@dataclass(frozen=True)
class ValidationFilter(Defense):
    """Scores each client's model on samples that the server holds back, and leaves out the worst.

    The score is Zeno's: the fall in the loss, less `rho` times the update's squared length. With `faulty`, that many
    are left out, as in the paper. Without, those with a score below 0 are, but at most half. The `root_samples` are
    training samples that no client has, and the same in every round.

    Source: Xie, Koyejo and Gupta, "Zeno: Distributed Stochastic Gradient Descent with Suspicion-based
    Fault-tolerance", 2019.
    """

    robust = True
    root_samples: Annotated[int, Field(ge=1)] = 100
    faulty: Annotated[int, Field(ge=1)] | None = None
    rho: Annotated[float, Field(ge=0, le=1e6)] = 0.01
    filters = True

    def check(self, clients: int) -> None:
        least = (self.faulty or 1) + 1
        require(clients >= least, f"at least {least} updates", clients)

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        losses = np.array([_loss(context, *own) for own in zip(updates, context.node_ids, strict=True)])
        penalties = self.rho * norms(updates) ** 2
        # A loss of the user's own may be negative, which `ranked` does not allow for.
        costs = context.ranked(losses - min(losses.min(), 0) + penalties, np.zeros(len(updates)))
        worst = np.argsort(costs, kind="stable")[-(self.faulty or len(updates) // 2) :]
        if not self.faulty:
            # The losses are on record, so only a penalty can be rounded otherwise.
            is_harmful = context.settled(penalties, _loss(context) - losses) | (losses == _WORST)
            worst = worst[is_harmful[worst]]
        context.reject(worst)
        return updates


def _loss(context: RuleContext, update: Vector | None = None, client: str | None = None) -> float:
    loss = context.server_data.evaluate(update, client).loss
    return loss if loss is not None and abs(loss) < _WORST else _WORST
