"""Adapts a socket to the HTTP parsers, with limits on idle time, total time and bytes received."""

import io
import math
import socket
import time
from typing import Any

_BUFFER_BYTES = 2**14


class HttpSocket:
    """Wraps a socket. Small writes wait for the next read or `flush`, so that a header and its body go together."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffered = b""
        self._idle_timeout = self._deadline = self._bytes_left = 0.0

    def set_limits(self, *, silence: float, total: float, max_bytes: float = math.inf) -> None:
        """Set the limits for the next exchange, in seconds: `silence` for each wait, and `total` for all of it."""
        self._idle_timeout, self._deadline, self._bytes_left = silence, time.monotonic() + total, max_bytes

    def receive_into(self, buffer: Any) -> int:
        self.flush()
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        if self._bytes_left <= 0:
            raise ConnectionAbortedError("the other end sends too much")
        self._set_timeout(min(self._idle_timeout, left))
        self._bytes_left -= (count := self.socket.recv_into(buffer))
        return count

    def sendall(self, data: bytes) -> None:
        self._buffered += data
        if len(self._buffered) >= _BUFFER_BYTES:
            self.flush()

    write = sendall

    def flush(self) -> None:
        if data := self._buffered:
            self._buffered = b""
            self._set_timeout(self._idle_timeout)
            self.socket.sendall(data)

    def _set_timeout(self, seconds: float) -> None:
        if self.socket.gettimeout() != seconds:  # Setting it is a system call, and TLS is read 16 KiB at a time.
            self.socket.settimeout(seconds)

    def makefile(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Reader(self))

    def close(self) -> None:
        """Do nothing. Parsers call this while a body is still being read, so the owner closes `socket` itself."""


class _Reader(io.RawIOBase):
    def __init__(self, http_socket: HttpSocket) -> None:
        self._http_socket = http_socket

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._http_socket.receive_into(buffer)
