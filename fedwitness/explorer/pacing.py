"""Limits the CPU time that following a run may take from it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ..scenarios.schema import cores

#: It may use this share of the cores however busy they are, and this share of the time that they stand idle.
BUSY_SHARE, IDLE_SHARE = 0.005, 0.5
#: Idle time up to this share does not count. It is a busy run's short waits, and working in those slows the run.
SHORT_WAITS = 0.2
_AT_FIRST, _MOST_SAVED = 0.1, 0.5


class Pacer:
    """Keeps an account of CPU seconds, which fills as time passes and as cores stand idle."""

    def __init__(self) -> None:
        self._credit, self._looked, self._idle = _AT_FIRST, time.monotonic(), _idle_seconds()

    def allowance(self) -> float:
        """Return the CPU seconds that may be spent now. It is negative after a step that took more."""
        now, idle = time.monotonic(), _idle_seconds()
        passed = cores() * (now - self._looked)
        earned = BUSY_SHARE * passed + IDLE_SHARE * max(0.0, idle - self._idle - SHORT_WAITS * passed)
        self._credit, self._looked, self._idle = min(_MOST_SAVED, self._credit + earned), now, idle
        return self._credit

    def forgive(self) -> None:
        """Fill the account, as no run is there to be slowed."""
        self._credit = _MOST_SAVED

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Take this thread's CPU time from the account."""
        started = time.thread_time()
        try:
            yield
        finally:
            self._credit -= time.thread_time() - started


def _idle_seconds() -> float:
    """Return how long the cores that this process may use have stood idle, by their share of the machine's."""
    return float(psutil.cpu_times().idle * cores() / (psutil.cpu_count() or cores()))
