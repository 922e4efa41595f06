"""Aggregators that choose the updates nearest to their neighbours."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from .base import Aggregator, RuleContext, Updates, Vector, require
from .geometry import by_column, combine, distance_noise, squared_distances

Faulty = Annotated[int, Field(ge=0)]


def krum_scores(distances: NDArray[np.float64], faulty: int) -> Vector:
    """Sum each update's squared distances to its n - faulty - 2 nearest others, and to at least one."""
    neighbours = max(1, len(distances) - faulty - 2)
    return np.asarray(np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1))


@dataclass(frozen=True)
class Krum(Aggregator):
    """The update with the lowest Krum score, or the mean of the `keep` lowest: Multi-Krum.

    The score is the paper's, over n - faulty - 2 neighbours. A tie goes to the first in node order.

    Source: Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent", 2017.
    """

    robust = True
    uses_weights = False
    faulty: Faulty = 1
    keep: Annotated[int, Field(ge=1)] = 1
    filters = True

    def check(self, clients: int) -> None:
        least = max(2 * self.faulty + 3, self.keep + self.faulty)
        require(clients >= least, f"at least {least} updates", clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        scores = krum_scores(squared_distances(updates), self.faulty)
        order = np.argsort(context.ranked(scores, len(updates) * distance_noise(updates)), kind="stable")
        context.reject(order[self.keep :])
        return combine((updates[row] for row in np.sort(order[: self.keep])), [1] * self.keep) / self.keep


@dataclass(frozen=True)
class Bulyan(Aggregator):
    """Krum picks n - 2 faulty updates one by one; then, by coordinate, the n - 4 faulty nearest their median.

    Source: El Mhamdi, Guerraoui and Rouault, "The Hidden Vulnerability of Distributed Learning in Byzantium", 2018.
    """

    robust = True
    uses_weights = False
    faulty: Faulty = 1
    filters = True

    def check(self, clients: int) -> None:
        require(clients >= 4 * self.faulty + 3, f"at least {4 * self.faulty + 3} updates", clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        distances, left, chosen = squared_distances(updates), list(range(len(updates))), []
        noise, scores = distance_noise(updates), np.zeros(len(updates))
        for _ in range(len(updates) - 2 * self.faulty):
            scores[left] = krum_scores(distances[np.ix_(left, left)], self.faulty)
            best = left.pop(int(context.ranked(scores, len(updates) * noise)[left].argmin()))
            # The order of the picks is not on the ledger, but among copies it changes nothing.
            others = scores[[row for row in left if distances[best, row] > noise[best]]]
            # With one neighbour, the nearest two tie exactly, and do so on every CPU.
            context.decides_between(
                scores[best], others[others != scores[best]] if len(left) - self.faulty <= 2 else others
            )
            chosen.append(best)
        context.reject(left)

        def around_the_median(block: Updates) -> Vector:
            block = block[sorted(chosen)]
            nearest = np.argsort(np.abs(block - np.median(block, axis=0)), axis=0, kind="stable")
            return np.asarray(np.take_along_axis(block, nearest[: len(block) - 2 * self.faulty], axis=0).mean(axis=0))

        return by_column(updates, around_the_median)
