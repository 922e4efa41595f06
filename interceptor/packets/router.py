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

from ..taps import Direction, Flow, OffsetTracker, PacketTap, Tap
from .queues import MAX_QUEUED, Queue
from .rules import Layout, firewall
from .segments import RST, SYN, Segment, reset_packet, reverse, with_checksums
from .shaping import Limits, LinkSimulator
from .streams import Stream, StreamCallbacks

# Well past the time that a node keeps an idle connection.
_FORGET_SECONDS = 600.0


@dataclass
class _HalfConnection:
    """One direction of a connection."""

    flow: Flow
    direction: Direction
    packet_taps: list[PacketTap]
    path: list[LinkSimulator]
    stream: Stream | None = None
    is_reset: bool = False
    was_used: bool = True
    first_seq: int | None = None


class Router:
    """Applies taps and link limits to queued packets.

    Create it in the router's namespace, and install its `firewall` there. It may then be served from anywhere.
    """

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
        self._uplinks = {name: LinkSimulator(limits, rng) for name, limits in links.items()}
        self._downlinks = {name: LinkSimulator(limits, rng) for name, limits in links.items()}
        self._halves: dict[bytes, _HalfConnection] = {}
        self._to_flush: set[Stream] = set()
        self._flow_numbers = itertools.count()
        self._timers = sched.scheduler(time.monotonic, lambda _: None)
        self._raw_socket = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        self._queues = [Queue(number, self._on_packet, queue_length) for number in range(len(layout.interfaces))]
        selectors = [selector for tap in taps for selector in (tap.requests, tap.replies)]
        self.firewall = firewall(layout, [*selectors, *(tap.selector for tap in packet_taps)], links.keys())
        self._later(_FORGET_SECONDS, self._forget_idle)

    def serve(self, keep_running: Callable[[], bool] = lambda: True) -> None:
        """Route packets while `keep_running()`.

        If a tap raises, so does this: a broken attack must not pass for none.
        """
        ready, queues = select.poll(), {queue.fileno(): queue for queue in self._queues}
        for descriptor in queues:
            ready.register(descriptor, select.POLLIN)
        while keep_running():
            seconds = min(self._timers.run(blocking=False) or 0.0, 0.05)
            for descriptor, _ in ready.poll(1000 * seconds):
                queues[descriptor].handle_some()
                while self._to_flush:
                    self._to_flush.pop().flush()

    def close(self) -> None:
        for queue in self._queues:
            queue.close()
        self._raw_socket.close()

    def _on_packet(self, queued: Any) -> None:
        segment = Segment(queued)
        half = self._halves.get(segment.ends)
        if half is None or (segment.flags & SYN and half.direction == "request" and segment.seq != half.first_seq):
            half = self._open(segment)
        half.was_used = True
        if half.is_reset:
            segment.take_off_queue()
            if not segment.flags & RST:  # Its sender missed the reset.
                self._inject(reset_packet(reverse(segment.ends), segment.ack))
            return
        for tap in half.packet_taps:
            if (raw := tap.decide(half.flow, half.direction, segment.raw)) is None:
                segment.take_off_queue()
                return
            if raw != segment.raw:
                segment.replace(raw)
        if half.stream:
            half.stream.take(segment)
            self._to_flush.add(half.stream)
        else:
            self._send(half.path, segment)

    def _open(self, segment: Segment) -> _HalfConnection:
        request_ends = segment.ends if segment.port in self._ports else reverse(segment.ends)
        caller, callee = (self._names.get(address, "") for address in (request_ends[:4], request_ends[4:8]))
        flow = Flow(next(self._flow_numbers), caller, callee)
        offsets = OffsetTracker(flow)
        packet_taps = [tap for tap in self._packet_taps if tap.selector.matches(flow)]
        is_tapped = any(tap.requests.matches(flow) or tap.replies.matches(flow) for tap in self._taps)
        sides: list[tuple[bytes, Direction, str, str]] = [
            (request_ends, "request", caller, callee),
            (reverse(request_ends), "reply", callee, caller),
        ]
        for ends, direction, sender, receiver in sides:
            path = [link for link in (self._uplinks.get(sender), self._downlinks.get(receiver)) if link]
            half = self._halves[ends] = _HalfConnection(flow, direction, packet_taps, path, first_seq=segment.seq)
            if is_tapped:
                send = partial(self._send, path) if path else self._release
                taps = [tap for tap in self._taps if tap.selects(flow, direction)]
                half.stream = Stream(offsets, direction, taps, StreamCallbacks(send, self._reset, self._later))
        return self._halves[segment.ends]

    def _send(self, path: list[LinkSimulator], segment: Segment) -> None:
        if not path:
            self._release(segment)
            return
        moment = time.monotonic()
        for link in path:
            if (arrival := link.arrival(len(segment.raw), moment)) is None:
                segment.take_off_queue()
                return
            moment = arrival
        self._timers.enterabs(moment, 0, self._release, (segment,))

    def _release(self, segment: Segment) -> None:
        if segment.queued:
            segment.queued.accept()
        else:
            self._inject(with_checksums(segment.raw) if segment.is_changed else segment.raw)

    def _reset(self, segment: Segment, seq: int) -> None:
        for ends, number in (segment.ends, seq), (reverse(segment.ends), segment.ack):
            if (half := self._halves.get(ends)) and half.stream:
                half.is_reset = True
                half.stream.drop_all()
            self._inject(reset_packet(ends, number))

    def _inject(self, raw: bytes) -> None:
        self._raw_socket.sendto(raw, (socket.inet_ntoa(raw[16:20]), 0))

    def _later(self, seconds: float, job: Callable[[], None]) -> None:
        self._timers.enter(seconds, 0, job)

    def _forget_idle(self) -> None:
        busy = {half.flow for half in self._halves.values() if half.was_used or (half.stream and half.stream.is_held)}
        for ends, half in list(self._halves.items()):
            half.was_used = False
            if half.flow not in busy:
                del self._halves[ends]
                if half.stream:
                    half.stream.drop_all()
        self._later(_FORGET_SECONDS, self._forget_idle)
