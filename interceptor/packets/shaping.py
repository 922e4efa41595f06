"""A node's link to the router. It is worked out here, since many kernels are built without netem."""

import random
from dataclasses import dataclass

# A link's buffer holds this long a backlog, or this many bytes if that is more. What comes on top is lost.
_BUFFER_SECONDS = 0.1
_BUFFER_BYTES = 2**16


@dataclass(frozen=True)
class Limits:
    """Each holds for each direction on its own. `latency` is one way, and `loss` a share of the packets."""

    bytes_per_second: float | None = None
    latency: float = 0.0
    loss: float = 0.0


class Line:
    """One direction of a link."""

    def __init__(self, limits: Limits, rng: random.Random) -> None:
        self._limits = limits
        self._rng = rng
        self._free_at = 0.0

    def arrival(self, size: int, now: float) -> float | None:
        """When a packet that enters now comes out, if it does."""
        limits = self._limits
        if self._rng.random() < limits.loss:
            return None
        if rate := limits.bytes_per_second:
            if self._free_at - now > max(_BUFFER_SECONDS, _BUFFER_BYTES / rate):
                return None
            now = self._free_at = max(now, self._free_at) + size / rate
        return now + limits.latency
