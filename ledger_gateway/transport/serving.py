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

from .wire import Wire

MAX_CONNECTIONS = 4096
MAX_HEADER_BYTES = 32 * 1024
HANDSHAKE_SECONDS = 30.0
IDLE_SECONDS = 120.0
REQUEST_SECONDS = 300.0

# Takes a fresh connection. Gives the socket to speak HTTP on, and entries for the WSGI environment.
Greeter = Callable[[socket.socket], tuple[socket.socket, dict[str, Any]]]

_log = logging.getLogger(__name__)


def listen_on_loopback() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=MAX_CONNECTIONS)


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()
    return f"{host}:{port}"


class _Cheroot(wsgi.Server):
    can_add_keepalive_connection = True

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        # Below ERROR are peers that hang up or garble a record, which attacks cause on purpose.
        _log.log(level if level >= logging.ERROR else logging.DEBUG, msg, exc_info=traceback)


class HttpServer:
    def __init__(self, listener: socket.socket, app: WSGIApplication, greet: Greeter, max_body: int) -> None:
        self._listener = listener
        self._greet = greet
        self._cheroot = _Cheroot(listener.getsockname(), app, server_name="fedwitness")
        self._cheroot.software = "fedwitness"
        self._cheroot.max_request_header_size = MAX_HEADER_BYTES
        self._cheroot.max_request_body_size = max_body
        self._places = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._open: set[socket.socket] = set()
        self._stopping = threading.Event()
        self._alarm, self._bell = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def start(self) -> None:
        """Serve until the process ends. As a context manager, it stops with its block."""
        self._acceptor.start()

    def __enter__(self) -> "HttpServer":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        # Not by calling the listener, whose address may mean something else in this process's namespace.
        with self._bell:
            self._alarm.close()
            self._acceptor.join()
        self._listener.close()
        for sock in list(self._open):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _accept(self) -> None:
        self._listener.setblocking(False)
        with selectors.DefaultSelector() as selector:
            for watched in self._listener, self._bell:
                selector.register(watched, selectors.EVENT_READ)
            while selector.select() and not self._stopping.is_set():
                with suppress(ConnectionAbortedError, BlockingIOError):
                    sock, _ = self._listener.accept()
                    if self._places.acquire(blocking=False):
                        threading.Thread(target=self._converse, args=(sock,), daemon=True).start()
                    else:
                        sock.close()

    def _converse(self, raw: socket.socket) -> None:
        with suppress(OSError), raw, ExitStack() as cleanup:
            cleanup.callback(self._places.release)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            raw.settimeout(HANDSHAKE_SECONDS)
            sock, environ = self._greet(raw)
            self._open.add(cleanup.enter_context(sock))
            cleanup.callback(self._open.discard, sock)
            wire = Wire(sock)
            connection: Any = HTTPConnection(
                self._cheroot, sock, lambda _, mode, __: wire.makefile() if "r" in mode else wire
            )
            connection.ssl_env = environ
            while not self._stopping.is_set():
                wire.allow(silence=IDLE_SECONDS, total=REQUEST_SECONDS)
                # An idle connection must end in silence. Cheroot would send a 408, which a tap would act on.
                if not (connection.rfile.peek(1) and connection.communicate()):
                    break
