"""The stretches of a round in which a plug-in's code runs, marked so that a supervisor can tell which one hangs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

# A step whose overrun ends the run has at least this many seconds, however short `round_timeout` is.
LEAST_LIMIT = 30.0


class Step(NamedTuple):
    """A stretch of a plug-in's code. `what` is in words. For an attack's `hook`, `attack` is its index."""

    what: str
    round_id: int
    node_id: str
    attack: int | None = None
    hook: str = ""


class Abandoned(Exception):
    """Raised in place of a step that hung when its round was first played."""

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.step = step


# Wraps a step. Entering it may raise `Abandoned`.
Watch = Callable[[Step], AbstractContextManager[None]]


def unwatched(step: Step) -> AbstractContextManager[None]:
    """The `Watch` for when nobody supervises."""
    return nullcontext()
