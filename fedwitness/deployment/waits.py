"""Keeps track of the clients that a server waits for, and of those that stall its rounds."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fedwitness.chaincode.records import in_node_order

Missing = Callable[[], Iterable[str]]
Clock = Callable[[], float]


class Awaited(NamedTuple):
    """A client that an open wait lacks, and how long that has lasted."""

    name: str
    step: str
    seconds: float


class Stall(NamedTuple):
    """A client that let `step` time out in `round`. It has done so in `rounds` rounds since it last got through."""

    name: str
    step: str
    round: int
    rounds: int


@dataclass(eq=False)
class _Wait:
    step: str
    round_id: int
    missing: Missing
    clock: Clock
    started: float
    patience: float | None
    lacking: set[str]

    @property
    def seconds(self) -> float:
        return max(0.0, self.clock() - self.started)


class Waits:
    """The open waits of one task, and the clients that earlier ones ended without. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: list[_Wait] = []
        self._round_id = 0
        self._passed: dict[str, set[str]] = defaultdict(set)
        # With each stall, the steps that its client had passed in that round. To pass only those again is no recovery.
        self._stalls: dict[str, tuple[Stall, set[str]]] = {}

    @contextmanager
    def awaiting(
        self, step: str, round_id: int, missing: Missing, clock: Clock, patience: float | None
    ) -> Iterator[None]:
        """Wrap a wait, as `Status.awaiting` describes."""
        wait = _Wait(step, round_id, missing, clock, clock(), patience, set(missing()))
        with self._lock:
            if round_id > self._round_id:
                self._round_id = round_id
                self._passed.clear()
            self._open.append(wait)
        has_timed_out = False
        try:
            yield
            has_timed_out = patience is None
        finally:
            with self._lock:
                self._open.remove(wait)
                self._note_answers(wait)
                for client in wait.lacking if has_timed_out else ():
                    self._note_timeout(client, wait)

    def now(self) -> tuple[list[Awaited], list[Stall]]:
        """Return whom it waits for, longest first, and who stalls the rounds."""
        with self._lock:
            awaited, stalls = list[Awaited](), dict[str, Stall]()
            for wait in self._open:
                self._note_answers(wait)
                seconds, names = wait.seconds, in_node_order(wait.lacking)
                awaited += [Awaited(name, wait.step, round(seconds, 1)) for name in names]
                if wait.patience is not None and seconds > wait.patience:
                    stalls |= {name: Stall(name, wait.step, wait.round_id, 1) for name in names}
            names = [one.name for one in awaited]
            # A client that a whole round has gone without, since it was not sampled, holds up nobody.
            recent = {name for name, (stall, _) in self._stalls.items() if stall.round >= self._round_id - 1}
            stalls |= {name: self._stalls[name][0] for name in recent | (self._stalls.keys() & names)}
            return awaited, [stalls[name] for name in in_node_order(stalls)]

    def _note_answers(self, wait: _Wait) -> None:
        before, wait.lacking = wait.lacking, set(wait.missing())
        for client in before - wait.lacking:
            self._passed[client].add(wait.step)
            if client in self._stalls and wait.step not in self._stalls[client][1]:
                del self._stalls[client]

    def _note_timeout(self, client: str, wait: _Wait) -> None:
        earlier = self._stalls[client][0] if client in self._stalls else None
        rounds = earlier.rounds + (wait.round_id > earlier.round > 0) if earlier else 1
        self._stalls[client] = Stall(client, wait.step, wait.round_id, rounds), self._passed[client] - {wait.step}
