"""The base of the attacks that keep within the bounds of the audit and of `localize`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.defenses.traces import output_layer
from fedwitness.fl_nodes.weights import Weights

from ..base import CollusionContext
from .vectors import Colluding, Matrix, as_vector, shaped_like

_HALVINGS = 10
# How a set of steps is cut back, and how often, if the steps pass one by one but not together.
_CUT, _CUTS = 0.8, 20


@dataclass(frozen=True)
class Evasive(Colluding):
    """Colluders that try each update on `context.audit`, and keep their scores at or below `limit`. 1 is suspected."""

    # There the audit sees no update, so it has no bound to keep within.
    works_on_sums = False
    limit: Annotated[float, Field(gt=0, le=1)] = 0.95

    def furthest(
        self,
        starts: Mapping[str, Weights],
        steps: Mapping[str, Matrix],
        context: CollusionContext,
        *,
        alike: bool = False,
    ) -> dict[str, Weights]:
        """Add to each start as much of its step as the audit lets pass. With `alike`, all add the same share.

        A step passes if no colluder's score ends above the limit, and no other client's above 1. A score that is
        higher at the starts must not rise.
        """
        origins, before = {n: as_vector(start) for n, start in starts.items()}, context.audit.scores(starts)
        bounds = {n: max(score, self.limit if n in starts else 1) for n, score in before.items()}

        def moved(shares: Matrix) -> dict[str, Weights]:
            return {n: shaped_like(starts[n], origins[n] + s * steps[n]) for n, s in zip(starts, shares, strict=True)}

        def failing(shares: Matrix) -> set[str]:
            return {n for n, score in context.audit.scores(moved(shares)).items() if score > bounds[n]}

        if not failing(high := np.ones(len(starts))):
            return moved(high)
        low = np.zeros(len(starts))
        for _ in range(_HALVINGS):
            failed = failing(middle := (low + high) / 2)
            fails = np.array([bool(failed) if alike else node_id in failed for node_id in starts])
            low, high = np.where(fails, low, middle), np.where(fails, middle, high)
        passing = (shares for cuts in range(_CUTS) if not failing(shares := low * _CUT**cuts))
        return moved(next(passing, 0 * low))


def longest_step(updates: Mapping[str, Weights], context: CollusionContext) -> float:
    """Return a length beyond what the audit allows any ordinary client, for a search to start from."""
    return 10 * max(float(np.linalg.norm(as_vector(update))) for update in {**updates, **context.honest}.values())


def without_output_layer(update: Weights, context: CollusionContext) -> Weights:
    """Zero the one tensor in which `localize` judges a direction."""
    layer = output_layer(context.tensors)
    return update | {layer.name: np.zeros_like(update[layer.name])} if layer else update


def unit(vector: Matrix) -> Matrix:
    """Return the vector with a length of 1, or zeros if it has no direction."""
    length = np.linalg.norm(vector := vector.astype(np.float64))
    return vector / length if 0 < length < np.inf else np.zeros_like(vector)
