"""Taps, which read selected traffic and decide what happens to it, and the flows and chunks that they see."""

import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .actions import Action, Delay, Drop, Forward, Modify, Reset

Direction = Literal["request", "reply"]


@dataclass(frozen=True)
class Flow:
    """One connection. Requests travel from `caller` to `callee`, and replies back."""

    number: int
    caller: str
    callee: str


@dataclass(frozen=True)
class Chunk:
    """A piece of one direction of a flow, as it arrived. Under TLS it is ciphertext.

    A message is all that one end sends before the other sends again; `offset` counts from its start.
    Where a message is cut into chunks differs from run to run, so decide by offset and not by chunk.
    """

    flow: Flow
    direction: Direction
    data: bytes
    offset: int
    time: float

    def covers(self, offset: int) -> bool:
        """Whether the chunk holds the byte at `offset` of its message."""
        return self.offset <= offset < self.offset + len(self.data)


@dataclass
class OffsetTracker:
    """Tracks which end of a flow sent last, to give each chunk its offset in its message."""

    flow: Flow
    last_direction: Direction | None = None
    offset: int = 0

    def chunk_of(self, direction: Direction, data: bytes) -> Chunk:
        """Record the next bytes in one direction, and return them as a chunk."""
        start = self.offset if direction == self.last_direction else 0
        self.last_direction, self.offset = direction, start + len(data)
        return Chunk(self.flow, direction, data, start, time.monotonic())


@dataclass(frozen=True)
class Selector:
    """Picks the flows from any of some callers to any of some callees. The default picks none."""

    links: Sequence[tuple[Set[str], Set[str]]] = ()

    def matches(self, flow: Flow) -> bool:
        return any(flow.caller in callers and flow.callee in callees for callers, callees in self.links)


@dataclass(frozen=True)
class Tap:
    """Passes each chunk that its selectors pick to `decide`, which returns an action. Both directions share `state`."""

    decide: Callable[[Chunk, dict[Any, Any]], Action]
    requests: Selector = Selector()
    replies: Selector = Selector()
    state: dict[Any, Any] = field(default_factory=dict)

    def selects(self, flow: Flow, direction: Direction) -> bool:
        return (self.requests if direction == "request" else self.replies).matches(flow)


@dataclass(frozen=True)
class PacketTap:
    """Passes whole IP packets, resent ones too, to `decide`. That returns the packet to forward, or None to drop it."""

    decide: Callable[[Flow, Direction, bytes], bytes | None]
    selector: Selector


def apply_taps(taps: Sequence[Tap], chunk: Chunk) -> tuple[float, bytes | Drop | Reset]:
    """Run the taps on a chunk, and return the delay and the outcome. Each tap sees what the one before passed on."""
    seconds = 0.0
    for tap in taps:
        match action := tap.decide(chunk, tap.state):
            case Forward():
                pass
            case Delay():
                seconds += action.seconds
            case Modify():
                chunk = replace(chunk, data=bytes(action.data))
            case _:
                return seconds, action
    return seconds, chunk.data
