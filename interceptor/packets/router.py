"""Takes packets from the queues, through the taps and over the links, and sends on what is left."""

import itertools
import random
import sched
import select
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..taps import Direction, Flow, PacketTap, Tap, Turns
from .queues import MAX_QUEUED, Queue
from .rules import Layout, firewall
from .segments import RST, SYN, Segment, reset_packet, reverse, with_checksums
from .shaping import Limits, Line
from .streams import Outlets, Stream

# Well past the time that a node keeps an idle connection.
_FORGET_SECONDS = 600.0


@dataclass
class _Way:
    """One direction of a connection."""

    flow: Flow
    direction: Direction
    packet_taps: list[PacketTap]
    lines: list[Line]
    stream: Stream | None = None
    is_reset: bool = False
    was_used: bool = True
    first_seq: int | None = None


class Router:
    """Create it in the router's namespace, and install `firewall` there. It may then be served from anywhere."""

    def __init__(
        self,
        layout: Layout,
        taps: Sequence[Tap],
        packet_taps: Sequence[PacketTap] = (),
        links: Mapping[str, Limits] | None = None,
        queue_length: int = MAX_QUEUED,
    ) -> None:
        links, rng = links or {}, random.Random(0)
        self._ports = layout.ports
        self._names = {address.packed: name for name, address in layout.addresses.items()}
        self._taps = taps
        self._packet_taps = packet_taps
        self._uplinks, self._downlinks = ({name: Line(limits, rng) for name, limits in links.items()} for _ in "ud")
        self._ways: dict[bytes, _Way] = {}
        self._fed: set[Stream] = set()
        self._flow_numbers = itertools.count()
        self._timers = sched.scheduler(time.monotonic, lambda _: None)
        self._forger = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        self._queues = [Queue(number, self._on_packet, queue_length) for number in range(len(layout.interfaces))]
        selectors = [selector for tap in taps for selector in (tap.requests, tap.replies)]
        self.firewall = firewall(layout, [*selectors, *(tap.selector for tap in packet_taps)], links.keys())
        self._later(_FORGET_SECONDS, self._forget_idle)

    def serve(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """If a tap raises, so does this: a broken attack must not pass for none."""
        ready, queues = select.poll(), {queue.fileno(): queue for queue in self._queues}
        for descriptor in queues:
            ready.register(descriptor, select.POLLIN)
        while is_wanted():
            seconds = min(self._timers.run(blocking=False) or 0.0, 0.05)
            for descriptor, _ in ready.poll(1000 * seconds):
                queues[descriptor].handle_some()
                while self._fed:
                    self._fed.pop().flush()

    def close(self) -> None:
        for queue in self._queues:
            queue.close()
        self._forger.close()

    def _on_packet(self, queued: Any) -> None:
        segment = Segment(queued)
        way = self._ways.get(segment.ends)
        if way is None or (segment.flags & SYN and way.direction == "request" and segment.seq != way.first_seq):
            way = self._open(segment)
        way.was_used = True
        if way.is_reset:
            segment.take_off_queue()
            if not segment.flags & RST:  # Its sender missed the reset.
                self._forge(reset_packet(reverse(segment.ends), segment.ack))
            return
        for tap in way.packet_taps:
            if (raw := tap.decide(way.flow, way.direction, segment.raw)) is None:
                segment.take_off_queue()
                return
            if raw != segment.raw:
                segment.replace(raw)
        if way.stream:
            way.stream.take(segment)
            self._fed.add(way.stream)
        else:
            self._send(way.lines, segment)

    def _open(self, segment: Segment) -> _Way:
        asking = segment.ends if segment.port in self._ports else reverse(segment.ends)
        caller, callee = (self._names.get(address, "") for address in (asking[:4], asking[4:8]))
        flow = Flow(next(self._flow_numbers), caller, callee)
        turns = Turns(flow)
        packet_taps = [tap for tap in self._packet_taps if tap.selector.matches(flow)]
        is_tapped = any(tap.requests.matches(flow) or tap.replies.matches(flow) for tap in self._taps)
        sides: list[tuple[bytes, Direction, str, str]] = [
            (asking, "request", caller, callee),
            (reverse(asking), "reply", callee, caller),
        ]
        for ends, direction, sender, receiver in sides:
            lines = [line for line in (self._uplinks.get(sender), self._downlinks.get(receiver)) if line]
            way = self._ways[ends] = _Way(flow, direction, packet_taps, lines, first_seq=segment.seq)
            if is_tapped:
                outlets = Outlets(partial(self._send, lines) if lines else self._release, self._reset, self._later)
                way.stream = Stream(turns, direction, [t for t in self._taps if t.selects(flow, direction)], outlets)
        return self._ways[segment.ends]

    def _send(self, lines: list[Line], segment: Segment) -> None:
        if not lines:
            self._release(segment)
            return
        moment = time.monotonic()
        for line in lines:
            if (arrival := line.arrival(len(segment.raw), moment)) is None:
                segment.take_off_queue()
                return
            moment = arrival
        self._timers.enterabs(moment, 0, self._release, (segment,))

    def _release(self, segment: Segment) -> None:
        if segment.queued:
            segment.queued.accept()
        else:
            self._forge(with_checksums(segment.raw) if segment.is_changed else segment.raw)

    def _reset(self, segment: Segment, seq: int) -> None:
        for ends, number in (segment.ends, seq), (reverse(segment.ends), segment.ack):
            if (way := self._ways.get(ends)) and way.stream:
                way.is_reset = True
                way.stream.silence()
            self._forge(reset_packet(ends, number))

    def _forge(self, raw: bytes) -> None:
        self._forger.sendto(raw, (socket.inet_ntoa(raw[16:20]), 0))

    def _later(self, seconds: float, job: Callable[[], None]) -> None:
        self._timers.enter(seconds, 0, job)

    def _forget_idle(self) -> None:
        busy = {way.flow for way in self._ways.values() if way.was_used or (way.stream and way.stream.is_held)}
        for ends, way in list(self._ways.items()):
            way.was_used = False
            if way.flow not in busy:
                del self._ways[ends]
                if way.stream:
                    way.stream.silence()
        self._later(_FORGET_SECONDS, self._forget_idle)
