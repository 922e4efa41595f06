"""Wraps a pyOpenSSL session as a socket that honours its timeout and raises only `OSError`."""

import os
import select
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from OpenSSL import SSL

Result = TypeVar("Result")

_RECORD_BYTES = 2**14


class TlsError(OSError):
    """A TLS error: the bytes that arrived are not valid TLS, or the other end sent an alert."""


class _Closed(ConnectionError):
    pass


class SecureSocket(socket.socket):
    """A TLS socket that takes over `plain`. The timeout covers a whole call, so trickling a record gains nothing."""

    def __init__(self, plain: socket.socket, session: SSL.Connection) -> None:
        timeout = plain.gettimeout()
        super().__init__(plain.family, plain.type, plain.proto, plain.detach())
        self.settimeout(timeout)
        self._session: SSL.Connection | None = session

    def close(self) -> None:
        super().close()
        if self.fileno() < 0:
            # Its buffers would wait for the garbage collector, which does not know how large they are.
            self._session = None

    def handshake(self) -> None:
        self._run_blocking(SSL.Connection.do_handshake)

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        try:
            return self._run_blocking(lambda session: session.recv(min(size, _RECORD_BYTES)))
        except _Closed:
            return b""

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        data = self.recv(nbytes or len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def send(self, data: Any, flags: int = 0, /) -> int:
        return self._run_blocking(lambda session: session.send(data))

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.send(rest) :]

    def _run_blocking(self, step: Callable[[SSL.Connection], Result]) -> Result:
        timeout, started = self.gettimeout(), time.monotonic()
        # The session knows only the file's number, which may be another file's by now.
        while (session := self._session) is not None and self.fileno() >= 0:
            try:
                return step(session)
            except SSL.WantReadError:
                awaited = select.POLLIN
            except SSL.WantWriteError:
                awaited = select.POLLOUT
            except SSL.Error as error:
                raise _as_os_error(error) from None
            poll = select.poll()
            poll.register(self, awaited)
            left = None if timeout is None else 1000 * (started + timeout - time.monotonic())
            if (left is not None and left <= 0) or not poll.poll(left):
                raise TimeoutError("timed out")
        raise ConnectionAbortedError("the socket is closed")


def _as_os_error(error: SSL.Error) -> OSError:
    if isinstance(error, SSL.SysCallError) and (number := error.args[0]) > 0:
        return OSError(number, os.strerror(number))
    if isinstance(error, SSL.SysCallError | SSL.ZeroReturnError):
        return _Closed("the other end closed the connection")
    return TlsError("TLS failed: " + "; ".join(reason for *_, reason in error.args[0]))
