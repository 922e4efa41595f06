"""Averages random buckets of updates, so that the next rule sees less skew."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.chaincode.records import MAX_MEMBERS

from ..weights import blocks
from .base import Defense, RuleContext, Updates, Vector, require
from .geometry import unforeseen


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
        means = np.empty((len(buckets), updates.shape[1]), updates.dtype)
        for mean, bucket in zip(means, buckets, strict=True):
            _mix(mean, [updates[row] for row in bucket], (weights[bucket] / weights[bucket].sum()).tolist())
        return means


def _mix(total: Vector, rows: list[Vector], shares: list[float]) -> None:
    """Write the sum of each row times its share to `total`. It goes value by value, so every CPU gets the same."""
    largest = np.finfo(total.dtype).max
    with np.errstate(over="ignore"):
        for block in blocks(len(total)):
            part = np.multiply(rows[0][block], shares[0], out=total[block])
            for row, share in zip(rows[1:], shares[1:], strict=True):
                part += row[block] * share
            np.clip(part, -largest, largest, out=part)  # The rounded shares may add up to a little over 1.
