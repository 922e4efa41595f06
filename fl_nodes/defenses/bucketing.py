"""Averages random buckets of updates, so that the next rule sees less skew."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.chaincode.records import MAX_MEMBERS

from .base import Defense, RuleContext, Updates, Vector, require
from .geometry import columns, unforeseen


@dataclass(frozen=True)
class Bucketing(Defense):
    """Shuffles the updates into buckets of `size`, and gives the next rule each bucket's mean.

    The last bucket may be smaller, and counts as much as any other. The shuffle follows from the task's seed and the
    digests of the round's models.

    Source: Karimireddy, He and Jaggi, "Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing", 2022.
    """

    robust = True
    size: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] = 2

    def check(self, clients: int) -> None:
        require(clients >= self.size, f"at least {self.size} updates", clients)

    def rows_after(self, clients: int) -> int:
        return -(-clients // self.size)

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        order = unforeseen(context).permutation(len(updates))
        buckets = np.split(order, range(self.size, len(order), self.size))
        context.merge(buckets)
        shares = np.concatenate([weights[bucket] / weights[bucket].sum() for bucket in buckets]).astype(updates.dtype)
        means, largest = updates[: len(buckets)], np.finfo(updates.dtype).max
        # In place, and value by value in a fixed order, so that every CPU gets the same bits.
        for part in columns(updates):
            terms = updates[order, part]
            terms *= shares[:, np.newaxis]
            totals = terms[:: self.size]
            with np.errstate(over="ignore"):
                for place in range(1, self.size):
                    totals[: len(order[place :: self.size])] += terms[place :: self.size]
            np.clip(totals, -largest, largest, out=means[:, part])  # The rounded shares may add up to over 1.
        return means
