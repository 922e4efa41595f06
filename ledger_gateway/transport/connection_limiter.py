"""Limits a listener's connections. When it is full an old one is closed, or one peer could keep all others out."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .open_files import share_of_files

MAX_CONNECTIONS = 4096
MAX_PENDING_HANDSHAKES = 1024
# A handshake is safe from eviction for this long.
GRACE_SECONDS = 1.0


class ConnectionLimiter:
    """Counts pending handshakes and established connections, each against a limit of its own."""

    def __init__(self) -> None:
        self._max_pending = share_of_files(1 / 8, MAX_PENDING_HANDSHAKES)
        self._max_established = share_of_files(5 / 8, MAX_CONNECTIONS)
        self._pending_handshakes: dict[socket.socket, float] = {}
        self._established: dict[str, dict[socket.socket, None]] = {}
        self._count = 0
        self._changed = threading.Condition()

    def begin_handshake(self, sock: socket.socket) -> socket.socket:
        """Count a new connection as pending. If there is no room, close the oldest once its grace period is over.

        Returns a duplicate of the socket for `end_handshake`, since TLS takes over the original.
        """
        with self._changed:
            while len(self._pending_handshakes) >= self._max_pending:
                oldest, since = next(iter(self._pending_handshakes.items()))
                if (left := since + GRACE_SECONDS - time.monotonic()) <= 0:
                    _disconnect(oldest)
                self._changed.wait(left if left > 0 else GRACE_SECONDS)
            self._pending_handshakes[handle := sock.dup()] = time.monotonic()
            return handle

    def end_handshake(self, handle: socket.socket) -> None:
        """Stop counting a handshake as pending, whether it succeeded or failed."""
        with self._changed, handle:
            del self._pending_handshakes[handle]
            self._changed.notify()

    @contextmanager
    def established(self, name: str, sock: socket.socket) -> Iterator[None]:
        """Count a connection of peer `name` during the block. If there is no room, close the busiest peer's oldest."""
        with self._changed:
            if self._count >= self._max_established:
                busiest = max(self._established, key=lambda peer: len(self._established[peer]))
                _disconnect(oldest := next(iter(self._established[busiest])))
                self._remove(busiest, oldest)
            self._established.setdefault(name, {})[sock] = None
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._remove(name, sock)

    def disconnect_all(self) -> None:
        with self._changed:
            for sock in [*self._pending_handshakes, *(sock for held in self._established.values() for sock in held)]:
                _disconnect(sock)

    def _remove(self, name: str, sock: socket.socket) -> None:
        if sock in (held := self._established.get(name, {})):
            del held[sock]
            self._count -= 1
            if not held:
                del self._established[name]


def _disconnect(sock: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
