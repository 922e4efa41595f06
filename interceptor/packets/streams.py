"""Turns one direction of a TCP connection into the chunks that a relay would show: each byte once, and in order."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ..actions import Drop, Reset
from ..taps import Direction, Tap, Turns, consult
from .segments import FIN, RST, SYN, Segment, require_same_length

# More than a sender can have unacknowledged, so no older byte is ever sent again.
_REMEMBERED_BYTES = 2**24


@dataclass(frozen=True)
class Outlets:
    """What a stream can have done. `reset` gets the first packet that is lost, and the first number not passed on."""

    send: Callable[[Segment], None]
    reset: Callable[[Segment, int], None]
    later: Callable[[float, Callable[[], None]], None]


class Stream:
    def __init__(self, turns: Turns, direction: Direction, taps: Sequence[Tap], outlets: Outlets) -> None:
        self._turns = turns
        self._direction = direction
        self._taps = taps
        self._outlets = outlets
        self._origin: int | None = None
        self._judged = 0
        self.is_held = False
        self._is_silenced = False
        # Packets that came early, or behind a delay.
        self._waiting: list[tuple[int, int, Segment]] = []
        self._arrivals = itertools.count()
        # A packet that is sent again must be changed again, or the original would get through.
        self._changes: deque[tuple[int, bytes]] = deque()

    def take(self, segment: Segment) -> None:
        has_data = len(segment.raw) > segment.data_start
        if segment.flags & SYN:
            self._origin = segment.seq + 1
            self._outlets.send(segment)
        elif self._is_silenced or (has_data and self._origin is None):
            segment.queued.drop()
        elif self._origin is None or not (has_data or segment.flags & (FIN | RST)):
            self._outlets.send(segment)
        else:
            # Sequence numbers wrap at 4 GiB, so a place is reckoned from the nearest one that is known.
            place = self._judged + (segment.seq - self._origin - self._judged + 2**31) % 2**32 - 2**31
            if self.is_held or (place > self._judged and not segment.flags & RST):
                heapq.heappush(self._waiting, (place, next(self._arrivals), segment))
            else:
                self._judge(place, segment)
                self._go_on()

    def silence(self) -> None:
        self._is_silenced = True
        while self._waiting:
            self._waiting.pop()[2].queued.drop()

    def _go_on(self) -> None:
        while self._waiting and not self.is_held and self._waiting[0][0] <= self._judged:
            place, _, segment = heapq.heappop(self._waiting)
            self._judge(place, segment)

    def _judge(self, place: int, segment: Segment) -> None:
        start, seconds, fate = self._judged, 0.0, b""
        if fresh := segment.raw[segment.data_start + max(0, start - place) :]:
            self._judged += len(fresh)
            seconds, verdict = consult(self._taps, self._turns.heard(self._direction, fresh))
            if not isinstance(verdict, bytes):
                self._after(seconds, partial(self._end, verdict, segment, start))
                return
            fate = verdict
        if fate != fresh:
            require_same_length(len(fresh), len(fate))
            self._changes.append((start, fate))
        if self._changes and (fate != fresh or place < start):
            self._apply_changes(place, segment)
        if seconds:
            self._after(seconds, partial(self._outlets.send, segment))
        else:
            self._outlets.send(segment)

    def _after(self, seconds: float, job: Callable[[], None]) -> None:
        def release() -> None:
            self.is_held = False
            job()
            self._go_on()

        self.is_held = True
        self._outlets.later(seconds, release)

    def _end(self, verdict: Drop | Reset, segment: Segment, place: int) -> None:
        self.silence()
        segment.queued.drop()
        if isinstance(verdict, Reset):
            self._outlets.reset(segment, (self._origin or 0) + place)

    def _apply_changes(self, place: int, segment: Segment) -> None:
        while self._changes and self._changes[0][0] < self._judged - _REMEMBERED_BYTES:
            self._changes.popleft()
        data = bytearray(segment.data)
        for start, changed in reversed(self._changes):
            low, high = max(start, place), min(start + len(changed), place + len(data))
            if high <= place:
                break
            if low < high:
                data[low - place : high - place] = changed[low - start : high - start]
        if data != segment.data:
            segment.replace_data(bytes(data))
