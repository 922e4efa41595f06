"""An aggregator that looks for outliers along the direction in which the updates differ most."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from .base import Aggregator, RuleContext, Updates, Vector, require
from .geometry import gram, mean_of, norms, unforeseen
from .krum import Faulty


@dataclass(frozen=True)
class DivideAndConquer(Aggregator):
    """DnC: leaves out the `faulty` updates that lie furthest along the top singular vector, and averages the rest.

    Each of the `iterations` looks at another random sample of so many `coordinates`, and an update must pass them all.
    `faulty` is the paper's c times m.

    Source: Shejwalkar and Houmansadr, "Manipulating the Byzantine", 2021.
    """

    robust = True
    uses_weights = False
    faulty: Faulty = 1
    coordinates: Annotated[int, Field(ge=1)] = 10_000
    iterations: Annotated[int, Field(ge=1, le=100)] = 1
    filters = True

    def check(self, clients: int) -> None:
        require(clients > 2 * self.faulty, f"more than {2 * self.faulty} updates", clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        (count, size), random = updates.shape, unforeseen(context)
        kept, first_out = np.ones(count, bool), count - self.faulty
        for _ in range(self.iterations if self.faulty else 0):
            is_whole = size <= self.coordinates
            sample = updates if is_whole else updates[:, np.sort(random.permutation(size)[: self.coordinates])]
            scores, noise = _outlier_scores(sample, context)
            if self.iterations == 1:
                scores = context.ranked(scores, noise)
            else:  # The ledger does not say in which iteration an update was left out, so it cannot settle a tie.
                ordered = np.sort(scores)
                context.decides_between(ordered[first_out - 1], ordered[first_out], noise[0])
            kept[np.argsort(scores, kind="stable")[first_out:]] = False
        context.reject(~kept)
        return mean_of(updates, kept)


def _outlier_scores(sample: Updates, context: RuleContext) -> tuple[Vector, Vector]:
    """Return each centred row's distance along the top singular vector, and the most that rounding can add to it."""
    # The left singular vectors are the eigenvectors of this small matrix.
    values, vectors = np.linalg.eigh(gram(sample, -sample.mean(axis=0, dtype=np.float64)))
    top, noise = np.sqrt(max(values[-1], 0)), 1e-13 * norms(sample).max()
    if top > noise:  # Otherwise the rows are copies.
        context.decides_between(values[-1], values[-2])
    # Short of such a tie, rounding turns the vector by less than this.
    return top * np.abs(vectors[:, -1]), np.full(len(sample), 1e-8 * top + noise)
