"""Tests whether a user's rule is deterministic. If it is not, a result that differs proves nothing."""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from fedwitness.fl_nodes.defenses.base import RuleFailed

Rules = TypeVar("Rules")

# A rule that picks one of two at random gives this many equal results once in a million times.
REPEATS = 20


class Twins(Generic[Rules]):
    """Separately built copies of the rules. They catch up with the history only when someone is to be accused."""

    def __init__(self, build: Callable[[], Rules]) -> None:
        self._build = build
        self._twins: list[Rules] = []
        self._due: list[Callable[[Rules], object]] = []

    def follow(self, step: Callable[[Rules], object]) -> None:
        """Queue a step that the original has taken."""
        self._due.append(step)

    def all_give(self, result: object) -> bool:
        """Take the queued steps, and return whether every copy gives this result at the last."""
        self._twins = self._twins or [self._build() for _ in range(REPEATS)]
        steps, self._due = self._due, []
        with suppress(RuleFailed):
            return all([step(twin) for step in steps][-1] == result for twin in self._twins)
        return False
