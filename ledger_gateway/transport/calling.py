"""Makes HTTP requests on pooled connections, since a handshake costs several times as much as a transfer.

It reads no proxy or certificate setting from the environment, follows no redirect and never retries.
"""

import http.client
import select
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

from .http_socket import HttpSocket

MAX_KEPT = 256
# Well under the server's idle limit, so that a request never races the server's close.
KEEP_SECONDS = 60.0


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def open_socket(address: str, timeout: float) -> socket.socket:
    sock = socket.create_connection(split_address(address), timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


class Connections:
    """A pool of one process's idle connections, one for each route. The least recently used is closed first."""

    def __init__(self, max_kept: int = MAX_KEPT) -> None:
        self._max_kept = max_kept
        self._idle: OrderedDict[Hashable, tuple[socket.socket, float]] = OrderedDict()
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
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a POST if there is a body, or else a GET, and yield the response.

        `silence` limits each wait for the other end, and `total` the whole exchange, in seconds. Raises `OSError` or
        `http.client.HTTPException`.
        """
        sock = self._take(route) or connect()
        try:
            http_socket = HttpSocket(sock)
            http_socket.set_limits(silence=silence, total=total)
            connection = http.client.HTTPConnection("fedwitness")
            connection.sock = http_socket
            connection.request("GET" if body is None else "POST", path, body, dict(headers))
            response = connection.getresponse()
            yield response
        except BaseException:
            sock.close()
            raise
        if response.isclosed() and not response.will_close:
            self._keep(route, sock)
        else:
            sock.close()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.popitem()[1][0].close()

    def _take(self, route: Hashable) -> socket.socket | None:
        with self._lock:
            if route not in self._idle:
                return None
            sock, since = self._idle.pop(route)
        # An idle connection has something to read only if the other end has closed it.
        poll = select.poll()
        poll.register(sock, select.POLLIN)
        if time.monotonic() - since > KEEP_SECONDS or poll.poll(0):
            sock.close()
            return None
        return sock

    def _keep(self, route: Hashable, sock: socket.socket) -> None:
        with self._lock:
            if route in self._idle:
                self._idle.pop(route)[0].close()
            self._idle[route] = sock, time.monotonic()
            if len(self._idle) > self._max_kept:
                self._idle.popitem(last=False)[1][0].close()
