"""Tells a death or a stall of a run's own processes from a failure of the network."""

import math
import multiprocessing
import time
from collections.abc import Callable

BEAT_SECONDS = 0.05
_POLL_SECONDS = 0.002
# A shorter gap is ordinary on a busy machine.
_SHORTEST_STALL = 0.5


class Heartbeats:
    """The time of each process's last heartbeat, in shared memory. Create it before the processes fork.

    A gap of over `tolerance` seconds between two beats is a stall. A stall of the launcher is a pause of the whole run,
    which may have set off any timeout. The launcher then stops beating, so nothing more is signed,
    and the round runs again.
    """

    def __init__(self, processes: int, tolerance: float) -> None:
        self._tolerance = max(tolerance, _SHORTEST_STALL)
        self._beats = multiprocessing.RawArray("d", [-math.inf] * processes)
        self._launcher = multiprocessing.RawValue("d", -math.inf)
        self._stall_end = multiprocessing.RawValue("d", -math.inf)

    def beat(self, process: int) -> None:
        """Record a beat of the process with that number."""
        now = time.monotonic()
        if self._tolerance < now - self._beats[process] < math.inf:
            self._stall_end.value = now
        self._beats[process] = now

    def beat_unless_paused(self) -> bool:
        """Beat for the launcher. Returns False, and does not beat, if the run was paused since its last beat."""
        now = time.monotonic()
        if self._tolerance < now - self._launcher.value < math.inf:
            return False
        self._launcher.value = now
        return True

    def halt(self) -> None:
        """Stop the launcher's beats, so that nothing more is signed."""
        self._launcher.value = -math.inf

    def await_launcher(self) -> None:
        """Return at once while the launcher beats. After a pause, wait here until it ends this process."""
        wait_until(lambda: time.monotonic() - self._launcher.value <= self._tolerance)

    def await_all(self) -> None:
        """Wait for a beat of every process. If one has died, the launcher ends the run meanwhile."""
        called = time.monotonic()
        wait_until(lambda: min(self._launcher.value, *self._beats) > called)

    def stalled_since(self, moment: float) -> bool:
        """Return whether any process has stalled since then, as when a plug-in holds the interpreter's lock."""
        return bool(self._stall_end.value > moment)


def wait_until(condition: Callable[[], bool]) -> None:
    """Poll until the condition holds, less often as the wait gets longer."""
    started = time.monotonic()
    while not condition():
        time.sleep(min(max(_POLL_SECONDS, (time.monotonic() - started) / 50), BEAT_SECONDS))
