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
from .seats import MAX_CONNECTIONS, Seats
from .wire import Wire

MAX_HEADER_BYTES = 32 * 1024
HANDSHAKE_SECONDS = 30.0
IDLE_SECONDS = 120.0
REQUEST_SECONDS = 300.0

# Takes a fresh connection. Gives the socket to speak HTTP on, the peer's name, and entries for the WSGI environment.
Greeter = Callable[[socket.socket], tuple[socket.socket, str, dict[str, Any]]]

_log = logging.getLogger(__name__)


def listen_on(address: str) -> socket.socket:
    family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET
    return socket.create_server(split_address(address), family=family, backlog=MAX_CONNECTIONS)


def listen_on_loopback() -> socket.socket:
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
    def __init__(self, listener: socket.socket, app: WSGIApplication, greet: Greeter, max_body: int) -> None:
        self._listener = listener
        self._greet = greet
        self._cheroot = _Cheroot(listener.getsockname()[:2], app, server_name="fedwitness")
        self._cheroot.software = "fedwitness"
        self._cheroot.max_request_header_size = MAX_HEADER_BYTES
        self._cheroot.max_request_body_size = max_body
        self._most_bytes = max_body + 2 * MAX_HEADER_BYTES  # Cheroot would read a chunk's size line without end.
        self._seats = Seats()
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
        self._seats.hang_up_all()

    def _accept(self) -> None:
        self._listener.setblocking(False)
        with selectors.DefaultSelector() as selector:
            for watched in self._listener, self._bell:
                selector.register(watched, selectors.EVENT_READ)
            while selector.select() and not self._stopping.is_set():
                try:
                    self._seat(self._listener.accept()[0])
                except (ConnectionAbortedError, BlockingIOError):
                    pass
                except (OSError, RuntimeError) as error:  # It is out of files or threads, for now.
                    _log.warning("cannot take a connection: %s", error)
                    self._stopping.wait(0.1)

    def _seat(self, raw: socket.socket) -> None:
        with ExitStack() as on_failure:
            handle = self._seats.seat_stranger(on_failure.enter_context(raw))
            on_failure.callback(self._seats.release, handle)
            threading.Thread(target=self._converse, args=(raw, handle), daemon=True).start()
            on_failure.pop_all()

    def _converse(self, raw: socket.socket, handle: socket.socket) -> None:
        with suppress(OSError), raw, ExitStack() as cleanup:
            try:
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                raw.settimeout(HANDSHAKE_SECONDS)
                sock, name, environ = self._greet(raw)
            finally:
                self._seats.release(handle)
            cleanup.enter_context(self._seats.seated(name, cleanup.enter_context(sock)))
            wire = Wire(sock)
            connection: Any = HTTPConnection(
                self._cheroot, sock, lambda _, mode, __: wire.makefile() if "r" in mode else wire
            )
            cleanup.callback(vars(connection).clear)  # It refers to itself, and would keep its buffers for long.
            connection.ssl_env = environ
            while not self._stopping.is_set():
                wire.allow(silence=IDLE_SECONDS, total=REQUEST_SECONDS, most_bytes=self._most_bytes)
                # An idle connection must end in silence. Cheroot would send a 408, which a tap would act on.
                goes_on = connection.rfile.peek(1) and connection.communicate()
                wire.flush()
                if not goes_on:
                    break
