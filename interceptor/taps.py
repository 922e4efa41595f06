"""What is seen, and by whom: flows, chunks, and a tap with one selector for each direction."""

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
    """Bytes as they arrived. Under TLS they are ciphertext.

    A message is all that one end sends before the other speaks again; `offset` counts from its start.
    Where a message is cut into chunks differs from run to run, so decide by offset and not by chunk.
    """

    flow: Flow
    direction: Direction
    data: bytes
    offset: int
    time: float

    def covers(self, offset: int) -> bool:
        return self.offset <= offset < self.offset + len(self.data)


@dataclass
class Turns:
    """Follows who speaks on a flow, which gives each chunk its offset."""

    flow: Flow
    speaking: Direction | None = None
    offset: int = 0

    def heard(self, direction: Direction, data: bytes) -> Chunk:
        start = self.offset if direction == self.speaking else 0
        self.speaking, self.offset = direction, start + len(data)
        return Chunk(self.flow, direction, data, start, time.monotonic())


@dataclass(frozen=True)
class Selector:
    """Picks the flows from any of some callers to any of some callees. The default picks none."""

    links: Sequence[tuple[Set[str], Set[str]]] = ()

    def matches(self, flow: Flow) -> bool:
        return any(flow.caller in callers and flow.callee in callees for callers, callees in self.links)


@dataclass(frozen=True)
class Tap:
    """`decide` reads each chunk that the selectors pick, and no other. Both directions share `state`."""

    decide: Callable[[Chunk, dict[Any, Any]], Action]
    requests: Selector = Selector()
    replies: Selector = Selector()
    state: dict[Any, Any] = field(default_factory=dict)

    def selects(self, flow: Flow, direction: Direction) -> bool:
        return (self.requests if direction == "request" else self.replies).matches(flow)


@dataclass(frozen=True)
class PacketTap:
    """`decide` gets whole IP packets, resent ones too. It gives the packet to pass on, or None to lose it."""

    decide: Callable[[Flow, Direction, bytes], bytes | None]
    selector: Selector


def consult(taps: Sequence[Tap], chunk: Chunk) -> tuple[float, bytes | Drop | Reset]:
    """How long to hold a chunk, and its fate then. Each tap acts on what the one before passed on."""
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
