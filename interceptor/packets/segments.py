"""One queued TCP packet. Its header is read by hand, since Scapy would cut the router's speed to a tenth."""

import struct
from collections.abc import Callable
from typing import Any

from scapy.layers.inet import IP, TCP
from scapy.packet import Packet

from ..actions import CannotModify

FIN, SYN, RST = 1, 2, 4

_TCP_HEADER = struct.Struct("!2xHIIBB")


class Segment:
    """A TCP packet. `queued` awaits the kernel's verdict; without it, only `raw` is left, and must be sent anew."""

    __slots__ = ("ack", "data_start", "ends", "flags", "is_changed", "port", "queued", "raw", "seq")

    def __init__(self, queued: Any) -> None:
        self.queued = queued
        self.is_changed = False
        self._read(queued.get_payload())

    def take_off_queue(self) -> None:
        if self.queued:
            self.queued.drop()
            self.queued = None

    @property
    def data(self) -> bytes:
        return self.raw[self.data_start :]

    def replace(self, raw: bytes) -> None:
        # In a user namespace, the kernel would discard a packet that was changed in its queue.
        self.take_off_queue()
        self.is_changed = True
        self._read(raw)

    def replace_data(self, data: bytes) -> None:
        self.replace(self.raw[: self.data_start] + data)

    def _read(self, raw: bytes) -> None:
        tcp = (raw[0] & 15) * 4
        self.raw = raw
        self.ends = raw[12:20] + raw[tcp : tcp + 4]  # Both addresses, then both ports; the sender's first.
        self.port, self.seq, self.ack, words, self.flags = _TCP_HEADER.unpack_from(raw, tcp)
        self.data_start = tcp + (words >> 4) * 4


def reverse(ends: bytes) -> bytes:
    """Swap the sender and the receiver in a segment's `ends`."""
    return ends[4:8] + ends[:4] + ends[10:] + ends[8:10]


def require_same_length(before: int, after: int) -> None:
    """Raise `CannotModify` if a change altered the number of bytes, which would break TCP's sequence numbers."""
    if before != after:
        raise CannotModify(
            f"an attack turned {before} bytes into {after}. On packets a change must keep their number, "
            "or TCP loses count and the flow stalls. The relay takes any length"
        )


def through_scapy(raw: bytes, hook: Callable[[Packet], object]) -> bytes | None:
    """Pass a packet to `hook` as a Scapy object, and return the result's bytes, or None to drop it."""
    packet = IP(raw)
    length = len(packet[TCP].payload)
    if (result := hook(packet)) is None:
        return None
    if not (isinstance(result, IP) and TCP in result):
        raise TypeError(f"it must return an IP packet that holds TCP, or None; not {result!r:.60}")
    require_same_length(length, len(result[TCP].payload))
    return bytes(result)


def with_checksums(raw: bytes) -> bytes:
    """Recompute a changed packet's checksums. Otherwise the receiver discards it, and TCP resends the original."""
    packet = IP(raw)
    del packet.chksum, packet[TCP].chksum
    return bytes(packet)


def reset_packet(ends: bytes, seq: int) -> bytes:
    """Build a TCP reset from the sender of `ends` to its receiver."""
    source, target, sport, dport = struct.unpack("!4s4sHH", ends)
    addresses = IP(src=".".join(map(str, source)), dst=".".join(map(str, target)))
    return bytes(addresses / TCP(sport=sport, dport=dport, seq=seq % 2**32, flags="R"))
