"""Aggregators that judge an update by the signs of its values.

Signs and their counts are exact, so only the comparisons of lengths can go another way on another CPU.
"""

import math
import statistics
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..weights import WHOLE, overlaps
from .base import LEAST_MAJORITY, Aggregator, RuleContext, Updates, Vector, require
from .clustering import NOISE, mean_shift
from .geometry import combine, mean_of, norms, shrinkage, unforeseen

# The shares of signs among fewer values are mostly chance.
_LEAST_WINDOW = 100
# Values that deviate by less than this share of their median are alike but for rounding.
_LEAST_DEVIATION = 1e-6
# Values that differ by a smaller share tie, since an earlier rule's rounding may merge them. In float32 none do.
_TIE = 1e-12


def _require_majority(clients: int) -> None:
    require(clients >= LEAST_MAJORITY, f"at least {LEAST_MAJORITY} updates", clients)


def _sign_counts(updates: Updates) -> NDArray[np.int64]:
    """Count each row's positive values, and its negative ones."""
    return np.array([(np.count_nonzero(row > 0), np.count_nonzero(row < 0)) for row in updates]).T


@dataclass(frozen=True)
class SignGuard(Aggregator):
    """Keeps the updates of usual length in the largest cluster of sign statistics, clips them, and averages.

    A usual length is between `shortest` and `longest` times the median. The statistics are the shares of positive,
    zero and negative values in a random stretch that is the share `window` of the model. This is the plain variant,
    with no feature for similarity or distance, and with mean shift set up as in the authors' code.

    Source: Xu et al., "Byzantine-robust Federated Learning through Collaborative Malicious Gradient Filtering", 2022.
    """

    robust = True
    uses_weights = False
    shortest: Annotated[float, Field(ge=0, lt=1)] = 0.1
    longest: Annotated[float, Field(gt=1)] = 3.0
    window: Annotated[float, Field(gt=0, le=1)] = 0.1
    filters = True

    def check(self, clients: int) -> None:
        _require_majority(clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        lengths = norms(updates)
        low, high = np.median(lengths) * np.array([self.shortest, self.longest])
        for bound in low, high:
            context.decides_between(lengths[lengths > 0], bound)  # A length of 0 is exact.
        labels = mean_shift(self._features(updates, context))
        kept = (low <= lengths) & (lengths <= high) & (labels == np.bincount(labels[labels != NOISE]).argmax())
        context.reject(~kept)
        return mean_of(updates, kept, shrinkage(lengths, statistics.median_low(lengths)))

    def _features(self, updates: Updates, context: RuleContext) -> NDArray[np.float64]:
        size = updates.shape[1]
        width = min(size, max(_LEAST_WINDOW, int(self.window * size)))
        start = unforeseen(context).randint(size - width + 1, dtype=np.int64)
        positive, negative = _sign_counts(updates[:, start : start + width])
        counts = np.stack([positive, width - positive - negative, negative], axis=1)
        return np.asarray(counts / np.maximum(counts.max(axis=0), 1))


@dataclass(frozen=True)
class RobustLearningRate(Aggregator):
    """The weighted mean, reversed in each coordinate where the updates' signs add up to less than `threshold`.

    By default that is 40% of the updates, and at most 8. This gives the authors' settings: 4 of 10, and 8 of 33 or 40.

    Source: Ozdayi, Kantarcioglu and Gel, "Defending against Backdoors in Federated Learning with Robust Learning
    Rate", 2021.
    """

    robust = needs_majority = overshoots = True
    threshold: Annotated[int, Field(ge=1)] | None = None

    def check(self, clients: int) -> None:
        require(clients >= (self.threshold or 0), f"at least {self.threshold} updates to reach its threshold", clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        count, size = updates.shape
        votes = np.zeros(size, np.min_scalar_type(-count - 1))
        for row in updates:
            votes += (row > 0).view(np.int8) - (row < 0).view(np.int8)
        mean = combine(updates, weights) / weights.sum()
        mean[np.abs(votes) < (self.threshold or min(8, math.ceil(2 * count / 5)))] *= -1
        return np.asarray(mean)


@dataclass(frozen=True)
class Lasa(Aggregator):
    """LASA: clips and sparsifies each update, then averages, tensor by tensor, those of usual length and signs.

    Each update loses the share `sparsity` of its values, the smallest in size. A tensor is usual if its length is
    within `length_radius` standard deviations of the median, and its balance of signs within `sign_radius`. As in the
    authors' code, the updates are first clipped to the median length, biases stay dense, and all updates are averaged
    in a tensor where none is usual.

    Source: Xu, Zhang and Hu, "Achieving Byzantine-Resilient Federated Learning via Layer-Adaptive Sparsified Model
    Aggregation", 2025.
    """

    robust = True
    uses_weights = False
    sparsity: Annotated[float, Field(ge=0, lt=1)] = 0.3
    length_radius: Annotated[float, Field(gt=0)] = 1.0
    sign_radius: Annotated[float, Field(gt=0)] = 1.0
    filters = True

    def check(self, clients: int) -> None:
        _require_majority(clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        layers, lengths = list(overlaps(context.tensors, WHOLE)), norms(updates)
        factors = shrinkage(lengths, statistics.median_low(lengths))
        if matrices := [place for tensor, _, place in layers if len(tensor.shape) > 1]:
            for row in updates:
                self._sparsify([row[place] for place in matrices], context)
        result, is_used = np.zeros(updates.shape[1]), np.zeros(len(updates), bool)
        for _, _, place in layers:
            layer = updates[:, place]
            positive, negative = _sign_counts(layer)
            kept = _is_usual((positive - negative) / np.maximum(positive + negative, 1), self.sign_radius)
            kept &= _is_usual(factors * norms(layer), self.length_radius, context)
            kept |= not kept.any()
            result[place] = mean_of(layer, kept, factors)
            is_used |= kept
        context.reject(~is_used)
        return result

    def _sparsify(self, parts: list[Vector], context: RuleContext) -> None:
        """Zero the smallest values of one update, in place. Those that tie with the largest of them go too."""
        sizes = np.concatenate(parts)
        np.abs(sizes, out=sizes)
        if dropped := len(sizes) - max(1, int(len(sizes) * (1 - self.sparsity))):
            sizes.partition(dropped - 1)
            cut = sizes[dropped - 1] * (1 + _TIE)
            if cut > sizes[dropped - 1] and len(above := sizes[sizes > cut * (1 - _TIE / 100)]):
                context.decides_between(above.min() / cut - 1, 0, noise=_TIE / 100)
            for part in parts:
                part *= np.abs(part) > cut


def _is_usual(values: Vector, radius: float, context: RuleContext | None = None) -> NDArray[np.bool_]:
    """Return which values are less than `radius` standard deviations from the median. If they are alike, all are.

    The same values give the same answer on every CPU. Pass the `context` if they may be rounded differently.
    """
    median, mean = np.median(values), math.fsum(values) / len(values)
    deviation = math.sqrt(math.fsum(np.square(values - mean)) / len(values))
    gaps, least = np.abs(values - median), _LEAST_DEVIATION * abs(median)
    if context and deviation:
        context.decides_between(deviation, least)
    if deviation <= least:
        return np.ones(len(values), bool)
    if context:
        context.decides_between(gaps, radius * deviation)
    return np.asarray(gaps < radius * deviation)
