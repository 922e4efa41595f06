"""Tells the death or the standstill of a run's own processes from a failure of the network."""

import math
import multiprocessing
import time
from collections.abc import Callable

BEAT_SECONDS = 0.05
_POLL_SECONDS = 0.002
# A shorter gap is ordinary on a busy machine.
_SHORTEST_STANDSTILL = 0.5


class Heartbeats:
    """Made before the processes fork. A gap of over `tolerance` seconds between two beats is a standstill.

    One of the launcher's is a pause of the whole run, which may have set off any timeout anywhere. The launcher then
    beats no more, so nothing more is signed, and the round is played again.
    """

    def __init__(self, processes: int, tolerance: float) -> None:
        self._tolerance = max(tolerance, _SHORTEST_STANDSTILL)
        self._beats = multiprocessing.RawArray("d", [-math.inf] * processes)
        self._launcher = multiprocessing.RawValue("d", -math.inf)
        self._standstill_end = multiprocessing.RawValue("d", -math.inf)

    def beat(self, process: int) -> None:
        now = time.monotonic()
        if self._tolerance < now - self._beats[process] < math.inf:
            self._standstill_end.value = now
        self._beats[process] = now

    def beat_unless_paused(self) -> bool:
        """Beat for the launcher. Returns False, and does not beat, if the run was paused since its last beat."""
        now = time.monotonic()
        if self._tolerance < now - self._launcher.value < math.inf:
            return False
        self._launcher.value = now
        return True

    def halt(self) -> None:
        """Let nothing more be signed."""
        self._launcher.value = -math.inf

    def await_launcher(self) -> None:
        """Return at once while the launcher beats. After a pause, wait here until it ends this process."""
        wait_until(lambda: time.monotonic() - self._launcher.value <= self._tolerance)

    def await_all(self) -> None:
        """Wait for a beat of every process. If one has died, the launcher ends the run meanwhile."""
        called = time.monotonic()
        wait_until(lambda: min(self._launcher.value, *self._beats) > called)

    def stood_still_since(self, moment: float) -> bool:
        """Whether some process did, such as one whose plug-in held the interpreter's lock."""
        return bool(self._standstill_end.value > moment)


def wait_until(condition: Callable[[], bool]) -> None:
    started = time.monotonic()
    while not condition():
        time.sleep(min(max(_POLL_SECONDS, (time.monotonic() - started) / 50), BEAT_SECONDS))
