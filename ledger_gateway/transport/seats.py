"""Who must go when a listener is full. It is never the newcomer, or one peer could keep all others out."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .open_files import share_of_files

MAX_CONNECTIONS = 4096
MAX_STRANGERS = 1024
# A handshake is safe from eviction for this long.
GRACE_SECONDS = 1.0


class Seats:
    """Strangers, who have not finished their handshake, are counted apart from peers whose name is known."""

    def __init__(self) -> None:
        self._most_strangers = share_of_files(1 / 8, MAX_STRANGERS)
        self._most_known = share_of_files(5 / 8, MAX_CONNECTIONS)
        self._strangers: dict[socket.socket, float] = {}
        self._known: dict[str, dict[socket.socket, None]] = {}
        self._count = 0
        self._changed = threading.Condition()

    def seat_stranger(self, sock: socket.socket) -> socket.socket:
        """Waits for room. Gives a second handle on the connection, since TLS takes over the first."""
        with self._changed:
            while len(self._strangers) >= self._most_strangers:
                oldest, since = next(iter(self._strangers.items()))
                if (left := since + GRACE_SECONDS - time.monotonic()) <= 0:
                    _hang_up(oldest)
                self._changed.wait(left if left > 0 else GRACE_SECONDS)
            self._strangers[handle := sock.dup()] = time.monotonic()
            return handle

    def release(self, handle: socket.socket) -> None:
        with self._changed, handle:
            del self._strangers[handle]
            self._changed.notify()

    @contextmanager
    def seated(self, name: str, sock: socket.socket) -> Iterator[None]:
        """If there is no room, the peer with the most connections loses its oldest."""
        with self._changed:
            if self._count >= self._most_known:
                greediest = max(self._known, key=lambda peer: len(self._known[peer]))
                _hang_up(oldest := next(iter(self._known[greediest])))
                self._unseat(greediest, oldest)
            self._known.setdefault(name, {})[sock] = None
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._unseat(name, sock)

    def hang_up_all(self) -> None:
        with self._changed:
            for sock in [*self._strangers, *(sock for held in self._known.values() for sock in held)]:
                _hang_up(sock)

    def _unseat(self, name: str, sock: socket.socket) -> None:
        if sock in (held := self._known.get(name, {})):
            del held[sock]
            self._count -= 1
            if not held:
                del self._known[name]


def _hang_up(sock: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
