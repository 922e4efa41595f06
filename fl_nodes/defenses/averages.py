"""Aggregators that are some kind of centre."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, StrictInt

from .base import Aggregator, RuleContext, Updates, Vector, require
from .geometry import by_column, combine, gram, shrinkage


@dataclass(frozen=True)
class FedAvg(Aggregator):
    """The weighted mean. With no defence before it, it is given one update at a time.

    Source: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
    """

    is_mean = True

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        return combine(updates, weights) / float(weights.sum())


@dataclass(frozen=True)
class Median(Aggregator):
    """Each coordinate's median, unweighted. Of an even count, the mean of the middle two.

    Source: Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", 2018.
    """

    robust = needs_majority = True
    uses_weights = False

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        return by_column(updates, lambda block: _trimmed_mean(block, (len(updates) - 1) // 2))


@dataclass(frozen=True)
class TrimmedMean(Aggregator):
    """Each coordinate's mean without its `trim` lowest and `trim` highest values, unweighted.

    `trim` is a count, or a fraction below 0.5 that is rounded down.

    Source: Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", 2018.
    """

    robust = needs_majority = True
    uses_weights = False
    trim: Annotated[StrictInt, Field(ge=0)] | Annotated[float, Field(ge=0, lt=0.5)] = 1

    def check(self, clients: int) -> None:
        cut = self._cut(clients)
        require(cut > 0 or not self.trim, f"enough updates for a share of {self.trim} to be one", clients)
        require(clients > 2 * cut, f"more than {2 * cut} updates", clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        return by_column(updates, lambda block: _trimmed_mean(block, self._cut(len(updates))))

    def _cut(self, clients: int) -> int:
        return int(self.trim if self.trim >= 1 else self.trim * clients + 1e-9)


def _trimmed_mean(block: Updates, cut: int) -> Vector:
    return np.asarray(np.sort(block, axis=0)[cut : len(block) - cut].mean(axis=0))


@dataclass(frozen=True)
class GeometricMedian(Aggregator):
    """The point with the least weighted sum of distances, by smoothed Weiszfeld steps from the global model.

    Source: Pillutla, Kakade and Harchaoui, "Robust Aggregation for Federated Learning", 2022.
    """

    robust = needs_majority = True
    iterations: Annotated[int, Field(ge=1, le=10_000)] = 100
    smoothing: Annotated[float, Field(gt=0)] = 1e-6

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        # The point is a mix of the updates, so the steps need only their inner products.
        products, mix = gram(updates), np.zeros(len(updates))
        for _ in range(self.iterations):
            towards = products @ mix
            distances = np.sqrt(np.maximum(mix @ towards - 2 * towards + products.diagonal(), 0))
            mix = weights / np.maximum(distances, self.smoothing)
            mix /= mix.sum()
        return combine(updates, mix)


@dataclass(frozen=True)
class CenteredClipping(Aggregator):
    """Moves the last round's result by the mean of the updates' differences from it, each clipped to `radius`.

    Unweighted, and without the paper's momentum on the clients.

    Source: Karimireddy, He and Jaggi, "Learning from History for Byzantine Robust Optimization", 2021.
    """

    remembers = True
    robust = needs_majority = True
    uses_weights = False
    radius: Annotated[float, Field(gt=0)] = 1.0
    iterations: Annotated[int, Field(ge=1, le=100)] = 1

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        centre: Vector = context.state.get("centre", np.zeros(updates.shape[1]))
        offset = np.empty_like(centre)  # `norm(row - centre)` gives the same, but its new arrays double the time.
        for _ in range(self.iterations):
            squares = [np.square(np.subtract(row, centre, out=offset), out=offset).sum() for row in updates]
            factors = shrinkage(np.sqrt(squares), self.radius) / len(updates)
            centre = centre * (1 - factors.sum()) + combine(updates, factors)
        context.state["centre"] = centre
        return centre.copy()
