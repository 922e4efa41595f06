"""Limits a listener's connections. When it is full an old one is closed, or one peer could keep all others out."""

import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from .open_files import share_of_files

MAX_CONNECTIONS = 8192
# Each connection has buffers, and may hold a reply that its peer does not read.
MAX_FOR_ONE_PEER = 256
MAX_PENDING_HANDSHAKES = 1024
# A handshake is safe from eviction for this long.
GRACE_SECONDS = 1.0


@dataclass(eq=False)
class Connection:
    """An established connection. It is closed at its `deadline`, which whoever serves it moves on."""

    sock: socket.socket
    transport: asyncio.Transport
    deadline: float

    def allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds


class ConnectionLimiter:
    """Counts pending handshakes and established connections, each against a limit of its own.

    It closes a connection without a word, not even TLS's notice, since a tap would take that for a reply.
    """

    def __init__(self) -> None:
        self._max_pending = share_of_files(1 / 8, MAX_PENDING_HANDSHAKES)
        self._max_established = share_of_files(5 / 8, MAX_CONNECTIONS)
        self._pending_handshakes: dict[asyncio.Task[None], float] = {}
        self._handshake_ended = asyncio.Event()
        self._established: dict[str, list[Connection]] = {}
        self._count = 0

    async def room_for_handshake(self) -> None:
        """Wait for room. If none comes, end the oldest handshake once its grace period is over."""
        while len(self._pending_handshakes) >= self._max_pending:
            oldest, since = next(iter(self._pending_handshakes.items()))
            if (left := since + GRACE_SECONDS - time.monotonic()) <= 0:
                oldest.cancel()
            self._handshake_ended.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._handshake_ended.wait(), left if left > 0 else None)

    def add_handshake(self, handshake: asyncio.Task[None]) -> None:
        self._pending_handshakes[handshake] = time.monotonic()
        handshake.add_done_callback(self._end_handshake)

    def add_established(self, name: str, connection: Connection) -> None:
        """Count a connection of peer `name`. If there is no room, close the busiest peer's oldest."""
        if self._is_full(name):
            self.close_overdue(time.monotonic())
        if self._is_full(name):
            max(self._established.get(name, []), *self._established.values(), key=len).pop(0).transport.abort()
            self._count -= 1
        self._established.setdefault(name, []).append(connection)
        self._count += 1

    def close_overdue(self, now: float) -> None:
        """Close the connections whose deadline has passed, and stop counting those that have ended."""
        for name, held in list(self._established.items()):
            for connection in held:
                if connection.deadline <= now:
                    connection.transport.abort()
            # One that is closing still has its file, for as long as the peer does not answer.
            held[:] = [connection for connection in held if connection.deadline > now and connection.sock.fileno() >= 0]
            if not held:
                del self._established[name]
        self._count = sum(map(len, self._established.values()))

    def _is_full(self, name: str) -> bool:
        return self._count >= self._max_established or len(self._established.get(name, ())) >= MAX_FOR_ONE_PEER

    def _end_handshake(self, handshake: asyncio.Task[None]) -> None:
        del self._pending_handshakes[handshake]
        self._handshake_ended.set()
