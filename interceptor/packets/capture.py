"""Saves every IP packet as it reaches the router, so before any tap or link acts on it."""

import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from scapy.data import DLT_RAW_ALT, ETH_P_IP
from scapy.utils import RawPcapWriter

_MAX_PACKET = 2**18
_BUFFER_BYTES = 2**27
_SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 33, 263, 6


class Capture:
    """Records the router's packets in a pcap file. Create it in the router's namespace."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETH_P_IP))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        with suppress(PermissionError):  # Only root may pass the system's cap. What does not fit is counted.
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        self._socket.settimeout(0.05)

    def save(self, path: Path, is_over: Callable[[], bool]) -> int:
        """Write packets until the traffic is over and all of it is read. Return the number that were missed."""
        with self._socket, RawPcapWriter(str(path), linktype=DLT_RAW_ALT, snaplen=_MAX_PACKET, sync=True) as file:
            file.write_header(None)
            while True:
                was_over = is_over()
                try:
                    packet = self._socket.recv(_MAX_PACKET)
                except TimeoutError:
                    if was_over:
                        return int(struct.unpack("II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1])
                else:
                    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
                    file.write_packet(packet, sec=seconds, usec=microseconds)
