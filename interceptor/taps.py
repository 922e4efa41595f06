"""What is seen, and by whom: flows, chunks, and a tap with one selector for each direction."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from .actions import Action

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


@dataclass(frozen=True)
class Selector:
    """Picks flows by their (caller, callee) ends. The default picks none."""

    links: Collection[tuple[str, str]] = frozenset()

    def matches(self, flow: Flow) -> bool:
        return (flow.caller, flow.callee) in self.links


@dataclass(frozen=True)
class Tap:
    """`decide` reads each chunk that the selectors pick, and no other. Both directions share `state`."""

    decide: Callable[[Chunk, dict[Any, Any]], Action]
    requests: Selector = Selector()
    replies: Selector = Selector()
    state: dict[Any, Any] = field(default_factory=dict)

    def selects(self, flow: Flow, direction: Direction) -> bool:
        return (self.requests if direction == "request" else self.replies).matches(flow)
