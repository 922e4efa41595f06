"""Gives `http.client` a deadline for a whole exchange. A socket's own timeout starts anew with each byte."""

import io
import socket
import time
from typing import Any


class HttpSocket(io.RawIOBase):
    """A socket for one request and its response. `silence` limits each wait, and `total` all of it, in seconds."""

    def __init__(self, sock: socket.socket, silence: float, total: float) -> None:
        self._socket = sock
        self._silence = silence
        self._deadline = time.monotonic() + total
        self._unsent = b""

    def sendall(self, data: bytes) -> None:
        """Hold the bytes until the first read, so that a header and its body go together."""
        self._unsent += data

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (seconds := min(self._silence, self._deadline - time.monotonic())) <= 0:
            raise TimeoutError("timed out")
        if self._socket.gettimeout() != seconds:  # Setting it is a system call, and TLS is read 16 KiB at a time.
            self._socket.settimeout(seconds)
        if self._unsent:
            self._socket.sendall(self._unsent)
            self._unsent = b""
        return self._socket.recv_into(buffer)

    def close(self) -> None:
        """Do nothing. `http.client` calls this while a body is still being read, so the owner closes the socket."""
