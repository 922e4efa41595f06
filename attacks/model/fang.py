from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedwitness.fl_nodes.defenses.geometry import norms, squared_distances
from fedwitness.fl_nodes.defenses.krum import krum_scores

from ..base import CollusionContext
from .vectors import Crafted, Matrix, as_vector, deviation

_SMALLEST_STEP = 1e-5


@dataclass(frozen=True)
class Fang(Crafted):
    """Colluders move each coordinate against its benign direction, in the way that suits the rule `against`.

    For `trimmed-mean` (and the median) each draws, with full knowledge, between the extreme benign weight and twice
    or half that; with partial knowledge, 3 to 4 deviations from the mean. As in the paper these are the models'
    weights, not the updates. For `krum` they send one vector of signs, halved from the paper's bound until Krum
    picks it. They send exact copies of it.

    Source: Fang et al., "Local Model Poisoning Attacks to Byzantine-Robust Federated Learning", 2020.
    """

    against: Literal["trimmed-mean", "krum"] = "trimmed-mean"

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        signs = np.where(benign.mean(axis=0) > 0, 1.0, -1.0)
        if self.against == "krum":
            return _past_krum(benign, colluders, signs)
        draws = context.rng.random((colluders, len(signs)))
        if not context.honest:
            return np.asarray(benign.mean(axis=0) - signs * (3 + draws) * deviation(benign))
        names = next(iter(context.honest.values()))
        origin = as_vector({name: context.global_model[name] for name in names})
        edge = origin + np.where(signs > 0, benign.min(axis=0), benign.max(axis=0))
        beyond = np.where(edge * signs < 0, 2 * edge, edge / 2)
        return np.asarray(edge + draws * (beyond - edge) - origin)


def _past_krum(benign: Matrix, colluders: int, signs: Matrix) -> Matrix:
    honest, root = len(benign), np.sqrt(len(signs))
    nearest = np.sort(np.sqrt(squared_distances(benign)), axis=1)[:, 1 : max(2, honest - 1)].sum(axis=1).min()
    step = nearest / (max(1, honest - colluders - 1) * root) + norms(benign).max() / root
    while _SMALLEST_STEP < step < np.inf:
        rows = np.concatenate([benign, np.tile(-step * signs, (colluders, 1))])
        if krum_scores(squared_distances(rows), colluders).argmin() >= honest:
            break
        step /= 2
    return np.asarray(-step * signs)
