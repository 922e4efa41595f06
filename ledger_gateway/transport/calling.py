"""Makes HTTP requests on pooled connections, since a handshake costs several times as much as a transfer.

It reads no proxy or certificate setting from the environment, follows no redirect and never retries.
"""

import itertools
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

from .response import Response, request_bytes
from .tls import CERTIFICATE_ERROR

MAX_KEPT = 256
# Well under the server's idle limit, so that a request never races the server's close.
KEEP_SECONDS = 60.0
_RECENT = 16


class Connections:
    """A pool of one process's idle connections, by route."""

    def __init__(self, max_kept: int = MAX_KEPT) -> None:
        self._max_kept = max_kept
        self._idle: dict[socket.socket, tuple[Hashable, float]] = {}
        self._on_route: dict[Hashable, list[socket.socket]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def request(
        self,
        route: Hashable,
        connect: Callable[[], socket.socket],
        path: str,
        *,
        body: bytes | None = None,
        headers: Mapping[str, str],
        silence: float,
        total: float,
    ) -> Iterator[Response]:
        """Send a POST if there is a body, or else a GET, and yield the response.

        `silence` limits each wait for the other end, and `total` the whole exchange, in seconds. Raises `OSError` or
        `BadResponse`. An `ssl.SSLError` means bytes that are not valid TLS, or an alert.
        """
        sock = self._take(route)
        try:
            sock = sock or connect()
            response = Response(sock, request_bytes(path, headers, body), silence, total)
            if response.status == CERTIFICATE_ERROR:
                raise ConnectionError(
                    "the other end takes this node's certificate for expired or not yet valid. Check its clock"
                )
            yield response
        except BaseException as error:
            if sock:
                sock.close()
            if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
                raise ConnectionError("the other end closed the connection") from None
            raise
        if response.is_read and response.status == 200:
            self._keep(route, sock)
        else:
            sock.close()

    def close(self) -> None:
        with self._lock:
            for sock in list(self._idle):
                self._remove(sock)
                sock.close()

    def _take(self, route: Hashable) -> socket.socket | None:
        with self._lock:
            if route not in self._on_route:
                return None
            since = self._remove(sock := self._on_route[route][-1])
        # An idle connection has something to read only if the other end has closed it.
        poll = select.poll()
        poll.register(sock, select.POLLIN)
        if time.monotonic() - since > KEEP_SECONDS or poll.poll(0):
            sock.close()
            return None
        return sock

    def _keep(self, route: Hashable, sock: socket.socket) -> None:
        with self._lock:
            self._idle[sock] = route, time.monotonic()
            self._on_route.setdefault(route, []).append(sock)
            if len(self._idle) > self._max_kept:
                self._remove(spare := self._least_useful())
                spare.close()

    def _least_useful(self) -> socket.socket:
        """Return a stale connection, or else one that was used a moment ago.

        Clients take turns, so the one that has waited longest is the next to be needed.
        """
        oldest, (_, since) = next(iter(self._idle.items()))
        if time.monotonic() - since > KEEP_SECONDS:
            return oldest
        return next(itertools.islice(reversed(self._idle), _RECENT, None), oldest)

    def _remove(self, sock: socket.socket) -> float:
        """Take a connection out of the pool, and return when it was put in."""
        route, since = self._idle.pop(sock)
        self._on_route[route].remove(sock)
        if not self._on_route[route]:
            del self._on_route[route]
        return since
