"""A socket as HTTP parsers want it, with a limit on silence and on the whole exchange."""

import io
import math
import socket
import time
from typing import Any

_HELD_BYTES = 2**14


class Wire:
    """Small writes wait for the next read or `flush`, so that a header and its body travel as one."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._held = b""
        self._silence = self._deadline = self._bytes_left = 0.0

    def allow(self, *, silence: float, total: float, most_bytes: float = math.inf) -> None:
        """Start the clocks. A peer that trickles bytes meets `total`, one that sends none meets `silence`."""
        self._silence, self._deadline, self._bytes_left = silence, time.monotonic() + total, most_bytes

    def receive_into(self, buffer: Any) -> int:
        self.flush()
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        if self._bytes_left <= 0:
            raise ConnectionAbortedError("the other end sends too much")
        self._wait_at_most(min(self._silence, left))
        self._bytes_left -= (count := self.socket.recv_into(buffer))
        return count

    def sendall(self, data: bytes) -> None:
        self._held += data
        if len(self._held) >= _HELD_BYTES:
            self.flush()

    write = sendall

    def flush(self) -> None:
        if data := self._held:
            self._held = b""
            self._wait_at_most(self._silence)
            self.socket.sendall(data)

    def _wait_at_most(self, seconds: float) -> None:
        if self.socket.gettimeout() != seconds:  # Setting it is a system call, and TLS is read 16 KiB at a time.
            self.socket.settimeout(seconds)

    def makefile(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Reader(self))

    def close(self) -> None:
        """Parsers call this while a body is still being read, so the owner closes `socket` itself."""


class _Reader(io.RawIOBase):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._wire.receive_into(buffer)
