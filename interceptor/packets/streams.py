"""Turns one direction of a TCP connection into the chunks that a relay would show: each byte once, and in order."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ..actions import Drop, Reset
from ..taps import Direction, OffsetTracker, Tap, apply_taps
from .segments import FIN, RST, SYN, Segment, require_same_length

# More than a sender can have unacknowledged, so no older byte is ever sent again.
_REMEMBERED_BYTES = 2**24


@dataclass(frozen=True)
class StreamCallbacks:
    """The router's operations that a stream calls. `reset` gets a lost packet, and the first number not passed on."""

    send: Callable[[Segment], None]
    reset: Callable[[Segment, int], None]
    later: Callable[[float, Callable[[], None]], None]


class Stream:
    """Reassembles one direction of a connection for the taps, and applies their decisions to its packets."""

    def __init__(
        self, offsets: OffsetTracker, direction: Direction, taps: Sequence[Tap], callbacks: StreamCallbacks
    ) -> None:
        self._offsets = offsets
        self._direction = direction
        self._taps = taps
        self._callbacks = callbacks
        self._origin: int | None = None
        self._processed = 0
        self.is_held = False
        self._is_dropping = False
        # By their place in the stream. Those that came early, or behind a delay, outlast a flush.
        self._waiting: list[tuple[int, int, Segment]] = []
        self._arrivals = itertools.count()
        # A packet that is sent again must be changed again, or the original would get through.
        self._changes: deque[tuple[int, bytes]] = deque()

    def take(self, segment: Segment) -> None:
        """Queue a packet for the next `flush`. One with no data to show is sent on at once."""
        has_data = len(segment.raw) > segment.data_start
        if segment.flags & SYN:
            self._origin = segment.seq + 1
            self._callbacks.send(segment)
        elif self._is_dropping or (has_data and self._origin is None):
            segment.take_off_queue()
        elif self._origin is None or not (has_data or segment.flags & (FIN | RST)):
            self._callbacks.send(segment)
        else:
            # Sequence numbers wrap at 4 GiB, so a place is reckoned from the nearest one that is known.
            place = self._processed + (segment.seq - self._origin - self._processed + 2**31) % 2**32 - 2**31
            # A reset need not be in step, so it must not wait for a gap to close.
            heapq.heappush(
                self._waiting, (self._processed if segment.flags & RST else place, next(self._arrivals), segment)
            )

    def flush(self) -> None:
        """Show the taps all the data that is now in order as one chunk, which spares most of their calls."""
        start, run, pieces = self._processed, [], []
        while self._waiting and not self.is_held and self._waiting[0][0] <= self._processed:
            place, _, segment = heapq.heappop(self._waiting)
            run.append((place, segment))
            pieces.append(fresh := segment.raw[segment.data_start + self._processed - place :])
            self._processed += len(fresh)
        for _, _, segment in self._waiting:
            segment.take_off_queue()  # Or they could fill it, and keep out the very packet that they wait for.
        data = b"".join(pieces)
        seconds, outcome = (
            apply_taps(self._taps, self._offsets.chunk_of(self._direction, data)) if data else (0.0, data)
        )
        if not isinstance(outcome, bytes):
            self._after(seconds, partial(self._end, outcome, run, start))
            return
        if is_changed := outcome is not data and outcome != data:
            require_same_length(len(data), len(outcome))
            self._changes.append((start, outcome))
        for place, segment in run if self._changes else ():
            if is_changed or place < start:
                self._apply_changes(place, segment)
        self._after(seconds, partial(self._send, run))

    def drop_all(self) -> None:
        """Drop the waiting packets, and all later ones."""
        self._is_dropping = True
        while self._waiting:
            self._waiting.pop()[2].take_off_queue()

    def _after(self, seconds: float, job: Callable[[], None]) -> None:
        def release() -> None:
            self.is_held = False
            job()
            self.flush()

        if seconds:
            self.is_held = True
            self._callbacks.later(seconds, release)
        else:
            job()

    def _send(self, run: list[tuple[int, Segment]]) -> None:
        for _, segment in run:
            self._callbacks.send(segment)

    def _end(self, outcome: Drop | Reset, run: list[tuple[int, Segment]], place: int) -> None:
        self.drop_all()
        for _, segment in run:
            segment.take_off_queue()
        if isinstance(outcome, Reset):
            self._callbacks.reset(run[-1][1], (self._origin or 0) + place)

    def _apply_changes(self, place: int, segment: Segment) -> None:
        while self._changes and self._changes[0][0] < self._processed - _REMEMBERED_BYTES:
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
