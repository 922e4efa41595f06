from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.weights import Weights

from ..base import CollusionContext
from ..data.backdoor import Backdoor
from ..known_round import pooled
from .evasion import Evasive, longest_step, unit, without_output_layer
from .vectors import Matrix, as_vector, shaped_like

# The share of its poisoned update that a colluder sends in any case. Much less would be suspected as empty.
_LEAST = 0.25
_MOST_SAMPLES = 128


@dataclass(frozen=True)
class EvasiveBackdoor(Evasive, Backdoor):
    """Colluders plant `backdoor` within the bounds of the audit and of `localize`, and hide it from `trace`.

    Each multiplies its poisoned update by as much of `boost` as the audit lets pass. `trace` measures a client's effect
    on the mistakes against its scatter on ordinary inputs. With `mask`, half of the colluders add a direction that
    widens this scatter, and the others subtract it, so that it cancels in a mean. That takes one of each half in the
    round, and a PyTorch model.
    """

    boost: Annotated[float, Field(ge=1, le=100)] = 1.0
    mask: bool = True

    @property
    def needs_torch(self) -> bool:
        return self.mask

    def attack_together(self, updates: dict[str, Weights], context: CollusionContext) -> dict[str, Weights]:
        vectors = {node_id: as_vector(update) for node_id, update in updates.items()}
        starts = {node_id: shaped_like(updates[node_id], _LEAST * vector) for node_id, vector in vectors.items()}
        boosted = self.furthest(starts, {n: (self.boost - _LEAST) * vector for n, vector in vectors.items()}, context)
        if not (self.mask and (factors := _cancelling_factors(context))):
            return boosted
        mask = longest_step(updates, context) * self._scatter(context)
        return self.furthest(boosted, {n: factor * mask for n, factor in factors.items()}, context, alike=True)

    def _scatter(self, context: CollusionContext) -> Matrix:
        """Return the direction that makes the target likelier on some ordinary inputs, and less likely on others."""
        if "inputs" not in context.state:  # The same in every round, since `trace` averages over the rounds.
            pool = pooled(context.samples)
            context.state["inputs"] = pool.x[context.rng.permutation(len(pool))[:_MOST_SAMPLES]]
        inputs, aggregate = context.state["inputs"], context.rules.aggregate({}).update
        halves = (Samples(x, np.full(len(x), self.target)) for x in np.array_split(inputs, 2))
        up, down = (without_output_layer(context.model.gradients(half, aggregate), context) for half in halves)
        return unit(as_vector(up) - as_vector(down))


def _cancelling_factors(context: CollusionContext) -> dict[str, float]:
    """Return a factor for each colluder, such that their weighted sum is 0. Empty if one half is missing."""
    signs = {node_id: (-1) ** context.clients.index(node_id) for node_id in context.colluders}
    totals = dict.fromkeys((1, -1), 0)
    for node_id, sign in signs.items():
        totals[sign] += len(context.samples[node_id]) if context.task.weighting == "samples" else 1
    lighter = min(totals.values())
    return {node_id: sign * lighter / totals[sign] for node_id, sign in signs.items()} if lighter else {}
