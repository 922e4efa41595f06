"""Simulates the bandwidth, latency and loss of a node's link, since many kernels are built without netem."""

import random
from dataclasses import dataclass

# A link's buffer holds this long a backlog, or this many bytes if that is more. What comes on top is lost.
_BUFFER_SECONDS = 0.1
_BUFFER_BYTES = 2**16


@dataclass(frozen=True)
class Limits:
    """A link's limits, for each direction on its own. `latency` is one way, and `loss` a share of the packets."""

    bytes_per_second: float | None = None
    latency: float = 0.0
    loss: float = 0.0


class LinkSimulator:
    """Simulates one direction of a link."""

    def __init__(self, limits: Limits, rng: random.Random) -> None:
        self._limits = limits
        self._rng = rng
        self._free_at = 0.0

    def arrival(self, size: int, now: float) -> float | None:
        """Return the time at which a packet that is sent `now` arrives, or None if it is lost."""
        limits = self._limits
        if self._rng.random() < limits.loss:
            return None
        if rate := limits.bytes_per_second:
            if self._free_at - now > max(_BUFFER_SECONDS, _BUFFER_BYTES / rate):
                return None
            now = self._free_at = max(now, self._free_at) + size / rate
        return now + limits.latency
