"""Schedules of the clients' learning rate, over the rounds.

An audit computes each factor again, perhaps on another platform. So none uses the C library's `pow` or `cos`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Annotated

from pydantic import Field

# (the round, from 1; the task's rounds) -> the factor on `clients.learning_rate`
Schedule = Callable[[int, int], float]

Factor = Annotated[float, Field(gt=0, le=1)]
Final = Annotated[float, Field(ge=0, le=1)]

_LEAST = 1e-12


@dataclass(frozen=True)
class Constant:
    """The same learning rate in every round."""

    def __call__(self, round_id: int, rounds: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Cosine:
    """Falls along half a cosine wave, from 1 in the first round to `final` just after the last."""

    final: Final = 0.0

    def __call__(self, round_id: int, rounds: int) -> float:
        # (1 + cos 2x) / 2 = sin²(π/2 - x), which stays exact near 0.
        sine = _sine(math.pi / 2 * _share_left(round_id, rounds))
        return _rounded(self.final + (1 - self.final) * sine * sine)


@dataclass(frozen=True)
class Linear:
    """Falls in a straight line, from 1 in the first round to `final` just after the last."""

    final: Final = 0.0

    def __call__(self, round_id: int, rounds: int) -> float:
        return _rounded(self.final + (1 - self.final) * _share_left(round_id, rounds))


@dataclass(frozen=True)
class Step:
    """Multiplies the rate by `factor` after each `every` rounds. By default, that is a third of the rounds."""

    every: Annotated[int, Field(ge=1)] | None = None
    factor: Factor = 0.1

    def __call__(self, round_id: int, rounds: int) -> float:
        return _power(self.factor, (round_id - 1) // (self.every or math.ceil(rounds / 3)))


@dataclass(frozen=True)
class Exponential:
    """Multiplies the rate by `factor` after each round."""

    factor: Factor = 0.99

    def __call__(self, round_id: int, rounds: int) -> float:
        return _power(self.factor, round_id - 1)


def _share_left(round_id: int, rounds: int) -> float:
    return (rounds - round_id + 1) / rounds


def _sine(angle: float) -> float:
    """Taylor's series, for an angle from 0 to π/2."""
    total = 1.0
    for n in range(24, 0, -2):
        total = 1 - total * angle * angle / (n * (n + 1))
    return angle * total


def _power(base: float, exponent: int) -> float:
    return _rounded(float(Context(prec=30, traps=[]).power(Decimal(base), exponent)))


def _rounded(factor: float) -> float:
    """Round to 12 digits, and keep it above 0."""
    return max(float(f"{factor:.12g}"), _LEAST)


SCHEDULES = {"constant": Constant, "cosine": Cosine, "linear": Linear, "step": Step, "exponential": Exponential}
