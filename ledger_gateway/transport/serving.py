"""Serves a WSGI application with a thread for each connection.

Cheroot parses HTTP. Its own accept loop and fixed pool are not used, because there one silent
connection, which is what a dropped flow looks like, holds up every other.
"""

import logging
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from wsgiref.types import WSGIApplication

from cheroot import wsgi
from cheroot.server import HTTPConnection

from .calling import split_address
from .connection_limiter import MAX_CONNECTIONS, ConnectionLimiter
from .http_socket import HttpSocket

MAX_HEADER_BYTES = 32 * 1024
HANDSHAKE_SECONDS = 30.0
IDLE_SECONDS = 120.0
REQUEST_SECONDS = 300.0

# Takes a new connection. Returns the socket to speak HTTP on, the peer's name, and entries for the WSGI environment.
Handshake = Callable[[socket.socket], tuple[socket.socket, str, dict[str, Any]]]

_log = logging.getLogger(__name__)


def listen_on(address: str) -> socket.socket:
    family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET
    return socket.create_server(split_address(address), family=family, backlog=MAX_CONNECTIONS)


def listen_on_loopback() -> socket.socket:
    """Listen on a free port of 127.0.0.1."""
    return listen_on("127.0.0.1:0")


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Cheroot(wsgi.Server):
    can_add_keepalive_connection = True

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        # Below ERROR are peers that hang up or garble a record, which attacks cause on purpose.
        _log.log(level if level >= logging.ERROR else logging.DEBUG, msg, exc_info=traceback)


class HttpServer:
    """Serves `app` on `listener`. Each connection goes through `handshake` first, which identifies the peer."""

    def __init__(self, listener: socket.socket, app: WSGIApplication, handshake: Handshake, max_body: int) -> None:
        self._listener = listener
        self._handshake = handshake
        self._cheroot = _Cheroot(listener.getsockname()[:2], app, server_name="fedwitness")
        self._cheroot.software = "fedwitness"
        self._cheroot.max_request_header_size = MAX_HEADER_BYTES
        self._cheroot.max_request_body_size = max_body
        self._max_bytes = max_body + 2 * MAX_HEADER_BYTES  # Cheroot would read a chunk's size line without end.
        self._limiter = ConnectionLimiter()
        self._stopping = threading.Event()
        self._wake_sender, self._wake_receiver = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def start(self) -> None:
        """Start serving in the background, until the process ends. As a context manager, it stops with its block."""
        self._acceptor.start()

    def __enter__(self) -> "HttpServer":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        # Wake the acceptor by a socket pair: the listener's address may mean something else in this namespace.
        with self._wake_receiver:
            self._wake_sender.close()
            self._acceptor.join()
        self._listener.close()
        self._limiter.disconnect_all()

    def _accept(self) -> None:
        self._listener.setblocking(False)
        with selectors.DefaultSelector() as selector:
            for watched in self._listener, self._wake_receiver:
                selector.register(watched, selectors.EVENT_READ)
            while selector.select() and not self._stopping.is_set():
                try:
                    self._start_connection(self._listener.accept()[0])
                except (ConnectionAbortedError, BlockingIOError):
                    pass
                except (OSError, RuntimeError) as error:  # It is out of files or threads, for now.
                    _log.warning("cannot take a connection: %s", error)
                    self._stopping.wait(0.1)

    def _start_connection(self, raw: socket.socket) -> None:
        with ExitStack() as on_failure:
            handle = self._limiter.begin_handshake(on_failure.enter_context(raw))
            on_failure.callback(self._limiter.end_handshake, handle)
            threading.Thread(target=self._serve_connection, args=(raw, handle), daemon=True).start()
            on_failure.pop_all()

    def _serve_connection(self, raw: socket.socket, handle: socket.socket) -> None:
        with suppress(OSError), raw, ExitStack() as cleanup:
            try:
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                raw.settimeout(HANDSHAKE_SECONDS)
                sock, name, environ = self._handshake(raw)
            finally:
                self._limiter.end_handshake(handle)
            cleanup.enter_context(self._limiter.established(name, cleanup.enter_context(sock)))
            http_socket = HttpSocket(sock)
            connection: Any = HTTPConnection(
                self._cheroot, sock, lambda _, mode, __: http_socket.makefile() if "r" in mode else http_socket
            )
            cleanup.callback(vars(connection).clear)  # It refers to itself, and would keep its buffers for long.
            connection.ssl_env = environ
            while not self._stopping.is_set():
                http_socket.set_limits(silence=IDLE_SECONDS, total=REQUEST_SECONDS, max_bytes=self._max_bytes)
                # An idle connection must close with no reply. Cheroot would send a 408, which a tap would act on.
                keep_alive = connection.rfile.peek(1) and connection.communicate()
                http_socket.flush()
                if not keep_alive:
                    break
