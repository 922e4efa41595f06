"""Defences that bound or smooth the updates before they are aggregated."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from ..weights import blocks
from .base import Defense, RuleContext, Updates, Vector, require
from .geometry import clip_rows, columns, norms, squared_distances


@dataclass(frozen=True)
class NormClip(Defense):
    """Shortens each update to `max_norm`, over all layers together. With `reject`, leaves longer ones out.

    Source: Sun et al., "Can You Really Backdoor Federated Learning?", 2019.
    """

    robust = True
    max_norm: Annotated[float, Field(gt=0)] = 1.0
    reject: bool = False

    @property
    def filters(self) -> bool:
        return self.reject

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        lengths = norms(updates)
        if not self.reject:
            return clip_rows(updates, lengths, self.max_norm)
        context.decides_between(lengths, self.max_norm)
        context.reject(lengths > self.max_norm)
        return updates


@dataclass(frozen=True)
class AdaptiveClip(Defense):
    """Clips to a bound that follows a `quantile` of the updates' lengths, and adds no noise.

    The bound starts at the first round's quantile. After each round it is multiplied by
    exp(-rate * (share unclipped - quantile)), the step of Andrew et al., "Differentially Private Learning with
    Adaptive Clipping", 2021. That step has not been compared with the text of the paper below.

    Source: Guo et al., "Resisting Distributed Backdoor Attacks in Federated Learning: A Dynamic Norm
    Clipping Approach", 2021.
    """

    robust = remembers = True
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.5
    rate: Annotated[float, Field(gt=0, le=10)] = 0.2

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        lengths = norms(updates)
        if bound := context.state.get("bound"):
            context.decides_between(lengths, bound)
        else:
            bound = float(np.quantile(lengths, self.quantile))
        context.state["bound"] = bound * math.exp(-self.rate * (float(np.mean(lengths <= bound)) - self.quantile))
        return clip_rows(updates, lengths, bound)


@dataclass(frozen=True)
class AdaptiveRobustClipping(Defense):
    """Shortens the k longest updates to the length of the next, where k is 2 `faulty` (n - `faulty`) / n, rounded down.

    Source: Allouah et al., "The Vital Role of Gradient Clipping in Byzantine-Resilient Distributed Learning", 2024.
    """

    robust = True
    faulty: Annotated[int, Field(ge=1)] = 1

    def check(self, clients: int) -> None:
        require(clients > 2 * self.faulty, f"more than {2 * self.faulty} updates", clients)

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        # The result is continuous in the lengths, so there is no near tie to declare.
        *longest, (bound, _) = _longest(updates, 2 * self.faulty * (len(updates) - self.faulty) // len(updates) + 1)
        for length, row in longest:
            if length > bound:
                factor = bound / length
                updates[row] *= factor if factor > 1e-30 else np.float64(factor)  # A float32 could not hold it.
        return updates


def _longest(updates: Updates, count: int) -> list[tuple[float, int]]:
    """Return the length and the number of the `count` longest rows, the longest first.

    Quick sums in the rows' own dtype rule out the others. They err by under 1%, unless they overflow or underflow.
    """
    size, rough, doubles = updates.shape[1], np.zeros(len(updates)), np.empty(2**15)
    with np.errstate(over="ignore"):
        for part in blocks(size):
            rough += np.vecdot(updates[:, part], updates[:, part])

    def length(row: int) -> float:
        total = 0.0
        for part in blocks(size, len(doubles)):
            np.copyto(block := doubles[: part.stop - part.start], updates[row, part])
            total += float(block @ block)
        return math.sqrt(total)

    rows = np.flatnonzero(rough >= 0.98 * min(np.sort(rough)[-count], 1e38) - 1e-25).tolist()
    return sorted(((length(row), row) for row in rows), reverse=True)[:count]


@dataclass(frozen=True)
class NearestNeighbourMixing(Defense):
    """Replaces each update by the mean of its n - `faulty` nearest, itself included.

    Source: Allouah et al., "Fixing by Mixing: A Recipe for Optimal Byzantine ML under Heterogeneity", 2023.
    """

    robust = True
    faulty: Annotated[int, Field(ge=1)] = 1

    def check(self, clients: int) -> None:
        require(clients > 2 * self.faulty, f"more than {2 * self.faulty} updates", clients)

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        distances, kept = squared_distances(updates), len(updates) - self.faulty
        order = np.argsort(distances, axis=1, kind="stable")
        for row, (last, first_out) in enumerate(order[:, kept - 1 : kept + 1]):
            if not np.array_equal(updates[last], updates[first_out]):  # Between copies, it changes nothing.
                context.decides_between(distances[row, last], distances[row, first_out])
        mixing = np.zeros(distances.shape)
        np.put_along_axis(mixing, order[:, :kept], 1, axis=1)
        for part in columns(updates):
            updates[:, part] = mixing @ updates[:, part].astype(np.float64) / kept
        return updates
