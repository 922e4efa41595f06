"""Schedules of the clients' learning rate, over the rounds."""

from collections.abc import Callable
from dataclasses import dataclass

# (the round, from 1; the task's rounds) -> the factor on `clients.learning_rate`
Schedule = Callable[[int, int], float]


@dataclass(frozen=True)
class Constant:
    """The same learning rate in every round."""

    def __call__(self, round_id: int, rounds: int) -> float:
        return 1.0


SCHEDULES = {"constant": Constant}
