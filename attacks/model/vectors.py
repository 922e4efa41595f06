"""Updates as vectors, for attacks that work on all layers at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, CollusionContext

Matrix = NDArray[np.float64]
Against = Literal["gradient-std", "std", "mean", "sign"]


def as_vector(update: Weights) -> NDArray[Any]:
    return np.concatenate([np.ravel(update[name]) for name in sorted(update)])


def as_matrix(updates: Mapping[str, Weights]) -> Matrix:
    return np.array([as_vector(update) for update in updates.values()], np.float64)


def shaped_like(update: Weights, vector: NDArray[Any]) -> Weights:
    names = sorted(update)
    pieces = dict(zip(names, np.split(vector, np.cumsum([update[name].size for name in names])[:-1]), strict=True))
    return {name: pieces[name].reshape(update[name].shape) for name in update}


@dataclass(frozen=True)
class Colluding(Attack):
    """Colluders that are shown the honest updates with `knowledge: full`, and only their own with `partial`."""

    knowledge: Literal["full", "partial"] = "full"

    @property
    def sees_honest(self) -> bool:
        return self.knowledge == "full"


@dataclass(frozen=True)
class Crafted(Colluding):
    """Colluders that craft their updates from benign ones.

    With `knowledge: full` those are the honest clients' updates of the round. With `partial`, or in a round with no
    honest update, they are the colluders' own.
    """

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        """Return one row for each colluder, or one vector for all."""
        raise NotImplementedError

    def attack_together(self, updates: dict[str, Weights], context: CollusionContext) -> dict[str, Weights]:
        benign = as_matrix(context.honest or updates)
        with np.errstate(all="ignore"):  # Honest training may have diverged already.
            rows = np.broadcast_to(self.craft(benign, len(updates), context), (len(updates), benign.shape[1]))
        return {node_id: shaped_like(updates[node_id], row) for node_id, row in zip(updates, rows, strict=True)}


def deviation(benign: Matrix) -> Matrix:
    """Return each coordinate's sample standard deviation, or 0 for a single update."""
    return np.asarray(benign.std(axis=0, ddof=min(1, len(benign) - 1)))


def push_against(against: Against, benign: Matrix) -> Matrix:
    """Return the direction in which `min-max` and `min-sum` move the benign mean."""
    if against == "gradient-std":  # The authors subtract it from a gradient, and an update has the other sign.
        return deviation(benign)
    if against == "std":
        return -deviation(benign)
    return np.asarray(-benign.mean(axis=0) if against == "mean" else -np.sign(benign.mean(axis=0)))
