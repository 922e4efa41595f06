"""Finds the plug-in that hangs.

Each process keeps its current step in shared memory, where the launcher reads it. So a step is found even if it holds
the interpreter's lock.
"""

import ctypes
import json
import math
import multiprocessing
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedwitness.fl_nodes.nodes.steps import LEAST_LIMIT, Abandoned, Step

from ..plugins.files import public_name
from ..scenarios.own_code import own_files, own_plug_ins
from ..scenarios.schema import Scenario
from .heartbeats import wait_until

# The code that a process runs: the clients', the server's, or that of attacks which others' messages wait for.
Side = Literal["clients", "server", "network"]

# A step that returns sooner holds nobody up.
_BRIEF_SECONDS = 0.1
_SAMPLED_SECONDS = 2.0
_NOTE_BYTES = 2**14
_STACK_CHARACTERS = 2000


class Stuck(Exception):
    """A plug-in took so long that the run cannot go on."""


@dataclass(frozen=True)
class Overrun:
    """A step that has not returned in time. If `costs_only_its_client`, the round can do without it."""

    step: Step
    message: str
    stack: str
    costs_only_its_client: bool


class _Slot(ctypes.Structure):
    """A process's oldest open step, which began at `since`, or infinity if there is none. `note` describes it."""

    _fields_ = (("since", ctypes.c_double), ("ended", ctypes.c_double), ("note", ctypes.c_char * _NOTE_BYTES))

    def describe(self, step: Step, place: str = "", stack: str = "") -> None:
        self.note = json.dumps([step, place, stack[-_STACK_CHARACTERS:]]).encode()

    def description(self) -> tuple[Step, str, str]:
        while True:
            with suppress(ValueError):  # It is being written.
                step, place, stack = json.loads(self.note)
                return Step(*step), place, stack


class Watchdog:
    """Times the steps in which plug-ins run. Create it before the processes fork.

    `abandoned` are the steps that hung in an earlier start of the run.
    Built-in code does not hang, so a run with no plug-in of the user's has no limits.
    """

    def __init__(self, scenario: Scenario, abandoned: Collection[Step]) -> None:
        self.abandoned = abandoned
        self._round_timeout = scenario.server.round_timeout
        self._longest_hold = min(scenario.server.fetch_timeout, self._round_timeout) / 2
        self._plug_ins = list(map(public_name, own_plug_ins(scenario)))
        self._files = set(own_files(scenario))
        # The last step that held up traffic, and the seconds of such steps that the network had not made up by its end.
        self._hold, self._backlog = multiprocessing.RawValue(_Slot), multiprocessing.RawValue("d")
        self._lock = threading.Lock()
        self._open: dict[int, tuple[float, Step]] = {}

    def expect(self, sides: Sequence[Side]) -> None:
        """Make room for the run's processes, in the order of their numbers."""
        self._slots = [(side, multiprocessing.RawValue(_Slot, math.inf, -math.inf)) for side in sides]

    def enter(self, process: int) -> None:
        """Select this process's slot. Call it at the start of a role's process."""
        self._side, self._slot = self._slots[process]

    @contextmanager
    def watch(self, step: Step) -> Iterator[None]:
        """Time a step of this thread. The time of a step that it interrupts starts again afterwards."""
        if step in self.abandoned:
            raise Abandoned(step)
        thread, started = threading.get_ident(), time.monotonic()
        outer = self._open.get(thread)
        self._mark(thread, step)
        try:
            yield
        finally:
            if _holds_messages(self._side, step) and (seconds := time.monotonic() - started) > _BRIEF_SECONDS:
                with self._lock:
                    self._hold.describe(step)
                    self._backlog.value, self._hold.ended = self._backlog_at(started) + seconds, time.monotonic()
            self._mark(thread, outer and outer[1])

    def sample(self) -> None:
        """Record where in the user's files this process's step is, as it nears its limit. Called by another thread."""
        with self._lock:
            if not self._plug_ins or time.monotonic() - self._slot.since < self._round_timeout - _SAMPLED_SECONDS:
                return
            thread = min(self._open, key=lambda thread: self._open[thread][0])
            frames = list(traceback.walk_stack(sys._current_frames()[thread]))[::-1]
            own = [n for n, (frame, _) in enumerate(frames) if frame.f_code.co_filename in self._files]
            place = ""
            if own:
                code, line = frames[own[0]][0].f_code, frames[own[0]][1]
                place = f"{Path(code.co_filename).name}:{code.co_qualname}, line {line}"
            stack = traceback.StackSummary.extract(iter(frames[own[0] if own else 0 :])).format()
            self._slot.describe(self._open[thread][1], place, "".join(stack))

    def clients_last_busy(self) -> float:
        """Return when the code of any client last ran."""
        now = time.monotonic()
        return max(now if slot.since < math.inf else slot.ended for side, slot in self._slots if side == "clients")

    def overrun(self, watching_since: float) -> Overrun | None:
        """Return a step that is past its limit, if any. Time before `watching_since` may have been a pause."""
        for side, slot in self._slots if self._plug_ins else ():
            if (seconds := time.monotonic() - max(since := slot.since, watching_since)) <= self._round_timeout:
                continue
            step, place, stack = slot.description()
            is_dispensable = side == "clients" and step.attack is not None and step.round_id > 0
            limit = self._round_timeout if is_dispensable else max(self._round_timeout, LEAST_LIMIT)
            if seconds > limit and slot.since == since:
                message = f"{_name(step)} has not returned after {limit:g} s."
                if place:
                    message += f" It is in {place}."
                elif step.attack is None:
                    message += f" The run's plug-ins are {', '.join(self._plug_ins)}."
                return Overrun(step, f"{message} To give it longer, raise server.round_timeout.", stack, is_dispensable)
        return None

    def require_free_network(self) -> None:
        """Raise `Stuck` if slow hooks on traffic may have caused a timeout. Call it before taking one as final."""
        for side, slot in self._slots if self._plug_ins else ():
            if (since := slot.since) < math.inf and _holds_messages(side, slot.description()[0]):
                self._await_return(slot, since)
        if self._plug_ins and self._backlog_at(time.monotonic()) > self._longest_hold:
            raise self._held_up_by(self._hold)

    def _await_return(self, slot: _Slot, since: float) -> None:
        wait_until(lambda: slot.since != since or time.monotonic() - since > self._longest_hold)
        if slot.since == since:
            raise self._held_up_by(slot)

    def _held_up_by(self, slot: _Slot) -> Stuck:
        return Stuck(
            f"{_name(slot.description()[0])} held up other nodes' messages until one timed out. "
            "A hook on traffic must return at once, and can hold one connection with Delay(seconds). "
            "To give it longer, raise server.fetch_timeout and server.round_timeout."
        )

    def _backlog_at(self, moment: float) -> float:
        return float(max(0.0, self._backlog.value - max(0.0, moment - self._hold.ended)))

    def _mark(self, thread: int, step: Step | None) -> None:
        with self._lock:
            self._slot.ended = now = time.monotonic()
            if step:
                self._open[thread] = now, step
            else:
                del self._open[thread]
            if self._open:
                since, oldest = min(self._open.values(), key=lambda entry: entry[0])
                self._slot.since = now  # So that the launcher never pairs one step's age with another's name.
                self._slot.describe(oldest)
            self._slot.since = since if self._open else math.inf


def _holds_messages(side: Side, step: Step) -> bool:
    return side == "network" and step.hook != "attack_round"  # That one runs between two rounds.


def _name(step: Step) -> str:
    return f"{f'in round {step.round_id}' if step.round_id else 'before the first round'}, {step.what} ({step.node_id})"
