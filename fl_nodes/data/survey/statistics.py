"""What a silo adds to a survey's sums for one column of numbers, and what the totals say.

Anyone who reads the ledger can read the totals, and two surveys may differ by one silo. So each silo's part is made
coarse enough to be seen alone. The sums are of whole numbers, and so do not depend on masks or order.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import MAX_NUMBER, MAX_SAMPLES

from ..meaning import FEWEST_ROWS

#: The bytes of each number in a masked vector.
WIDTH = 48
#: A column's typical size is given as a logarithm, in this many steps for each doubling.
SIZE_STEPS = 8
_ONE = 2**96
_MOST_BITS = 4


@dataclass(frozen=True)
class Sums:
    """The sums of one column, over one silo or several."""

    #: About the number of known values, and that times their mean and their mean square, in fixed point.
    weight: int = 0
    total: int = 0
    squares: int = 0
    #: The number of silos in which the column varies, and the sums of their sizes and of the squares of those.
    varying: int = 0
    sizes: int = 0
    size_squares: int = 0

    def __sub__(self, other: "Sums") -> "Sums":
        return Sums(*(ours - theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def mean(self) -> float:
        return float(Fraction(self.total, self.weight * _ONE))

    @property
    def deviation(self) -> float:
        return math.sqrt(Fraction(self.squares * self.weight - self.total**2, (self.weight * _ONE) ** 2))

    @property
    def size(self) -> float:
        """The typical size of the values, for the sums of one silo in which the column varies."""
        return float(2 ** (self.sizes / SIZE_STEPS))

    def could_be_of(self, silos: int) -> bool:
        """Whether that many honest silos could have these sums."""
        return (
            0 <= self.weight <= silos * MAX_SAMPLES
            and self.total**2 <= self.squares * self.weight
            and 0 <= self.squares <= self.weight * (int(MAX_NUMBER) * _ONE) ** 2
            and 0 <= self.varying <= min(silos, self.weight)
            and self.sizes**2 <= self.size_squares * self.varying
            and 0 <= self.size_squares <= self.varying * (1100 * SIZE_STEPS) ** 2
        )


SUMS_PER_COLUMN = len(fields(Sums))


def flattened(columns: Sequence[Sums]) -> list[int]:
    return [number for sums in columns for number in astuple(sums)]


def by_column(numbers: Sequence[int]) -> list[Sums]:
    return [Sums(*numbers[start : start + SUMS_PER_COLUMN]) for start in range(0, len(numbers), SUMS_PER_COLUMN)]


def sums_of(known: NDArray[np.float64], gaps: int) -> Sums:
    """Return a silo's part, for a column with these `known` values and this many gaps."""
    values, counts = np.unique(known, return_counts=True)
    weight = len(known) + gaps % FEWEST_ROWS  # The number of rows is public, so this shows the gaps only in tens.
    if len(known) < FEWEST_ROWS:
        return Sums()
    if len(known) - counts.max() < FEWEST_ROWS:  # Its mean would count the few rows that differ.
        if counts.max() >= FEWEST_ROWS:
            return _moments(weight, float(values[counts.argmax()]), 0)
        step = 2.0 ** math.floor(math.log2((values[-1] - values[0]) / 2))  # Every count is small, so only the range.
        return _moments(weight, round((values[0] + values[-1]) / 2 / step) * step, step)
    ordered, depth = np.repeat(values, counts), min(FEWEST_ROWS, len(known) // 4)
    low, high = ordered[depth - 1], ordered[-depth]
    if low == high:
        return _moments(weight, float(low), 0)
    size = round(SIZE_STEPS * math.log2(np.median(np.abs(ordered[ordered != 0]))))
    ordered = ordered.clip(low - 2 * (high - low), high + 2 * (high - low))  # Or the deviation would count outliers.
    step = _step(len(known), deviation := float(ordered.std()))
    mean, deviation = (round(value / step) * step for value in (float(ordered.mean()), deviation))
    return _moments(weight, mean, deviation, 1, size, size**2)


def dithered(columns: Mapping[str, Sums]) -> dict[str, Sums]:
    """Move each rounded mean and deviation of a silo by up to half a step.

    The silos' weights are public, so a total of a few rounded terms could be solved for each of them. The shifts come
    from a hash of all the silo's rounded statistics. So they show nothing more, and one table always gives the same.
    """
    seed, moved = hashlib.sha256(repr(sorted(columns.items())).encode()).digest(), dict(columns)
    for name, sums in columns.items():
        if sums.weight and sums.deviation:
            bits, step = hashlib.sha256(seed + name.encode()).digest(), _step(sums.weight, sums.deviation)
            first, second = (step * (int.from_bytes(half) / 2**128 - 0.5) for half in (bits[:16], bits[16:]))
            sizes = sums.varying, sums.sizes, sums.size_squares
            moved[name] = _moments(sums.weight, sums.mean + first, sums.deviation + second, *sizes)
    return moved


def _step(count: int, deviation: float) -> float:
    """Return the step of the rounding. The fewer the rows, the more each of them shows, and so the coarser it is."""
    bits = min(_MOST_BITS, max(1, int(math.log2(count / FEWEST_ROWS))))
    return 2.0 ** (math.floor(math.log2(deviation)) - bits)


def _moments(weight: int, mean: float, deviation: float, *sizes: int) -> Sums:
    centre, spread = round(Fraction(mean) * _ONE), round(Fraction(deviation) * _ONE)
    return Sums(weight, weight * centre, weight * (centre**2 + spread**2), *sizes)
