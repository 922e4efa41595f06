from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedwitness.fl_nodes.defenses.geometry import norms, squared_distances
from fedwitness.fl_nodes.defenses.krum import krum_scores

from ..base import CollusionContext
from .vectors import Crafted, Matrix, as_vector, deviation

_SMALLEST_STEP = 1e-5

Variant = Literal["trimmed-mean", "krum"]


def variant_for(aggregator: str) -> Variant:
    """Return the variant for an aggregator. The paper uses Krum's on Bulyan too, and the other on the rest."""
    return "krum" if aggregator in ("krum", "bulyan") else "trimmed-mean"


@dataclass(frozen=True)
class Fang(Crafted):
    """Colluders move each coordinate against its benign direction, in the way that suits the rule `against`.

    For `trimmed-mean` (and the median) each draws, with full knowledge, between the extreme benign weight and twice
    or half that; with partial knowledge, 3 to 4 deviations from the mean. As in the paper these are the models'
    weights, not the updates. For `krum` they send one vector of signs, halved from the paper's bound until Krum
    picks it or the step is 1e-5. With partial knowledge they try it against their own updates: one copy first, and
    one more each time that the search fails. They send exact copies, and the benign direction is that of the mean.
    A scenario that leaves out `against` gets the variant for its aggregator.

    Source: Fang et al., "Local Model Poisoning Attacks to Byzantine-Robust Federated Learning", 2020.
    """

    against: Variant = "trimmed-mean"

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        signs = np.where(benign.mean(axis=0) > 0, 1.0, -1.0)
        if self.against == "krum":
            return -signs * (_step(benign, colluders, signs) if context.honest else _step_from_own(benign, signs))
        draws = context.rng.random((colluders, len(signs)))
        if not context.honest:
            return np.asarray(benign.mean(axis=0) - signs * (3 + draws) * deviation(benign))
        names = next(iter(context.honest.values()))
        origin = as_vector({name: context.global_model[name] for name in names})
        edge = origin + np.where(signs > 0, benign.min(axis=0), benign.max(axis=0))
        beyond = np.where(edge * signs < 0, 2 * edge, edge / 2)
        return np.asarray(edge + draws * (beyond - edge) - origin)


def _step_from_own(own: Matrix, signs: Matrix) -> float:
    """The step at which Krum prefers one crafted update to the colluders' own; failing that two copies, and so on."""
    # With more copies than Krum has neighbours, they score 0 at any step, which says nothing of the real round.
    for copies in range(1, max(1, len(own) - 2) + 1):
        if (step := _step(own, copies, signs)) > _SMALLEST_STEP:
            break
    return step


def _step(benign: Matrix, copies: int, signs: Matrix) -> float:
    """The paper's bound (Theorem 1), halved until Krum picks one of the `copies` or the step is the smallest."""
    size, lengths, along, apart = len(signs), norms(benign), benign @ signs, squared_distances(benign)
    nearest = np.sort(np.sqrt(apart), axis=1)[:, 1 : max(2, len(benign) - 1)].sum(axis=1).min()
    step = float((nearest / max(1, len(benign) - copies - 1) + lengths.max()) / np.sqrt(size))
    # The copies come last and lose a tie. With one neighbour the nearest two always tie, however long the step.
    distances, count = np.pad(apart, (0, copies)), len(benign)
    while _SMALLEST_STEP < step < np.inf:
        distances[count:, :count] = lengths**2 + 2 * step * along + size * step**2
        distances[:count, count:] = distances[count:, :count].T
        if krum_scores(distances, copies).argmin() >= count:
            break
        step /= 2
    return step
