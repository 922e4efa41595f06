"""Serves HTTP with aiohttp, on one event loop for each listener. A silent connection thus holds up no other."""

import asyncio
import logging
import math
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import uvloop
from aiohttp import http_exceptions, web

from fedwitness.chaincode.envelope import Identity

from ..identity import Signer, TrustRoots
from . import tls
from .connection_limiter import GRACE_SECONDS, MAX_CONNECTIONS, Connection, ConnectionLimiter

MAX_HEADERS, MAX_HEADER_BYTES = 24, 2048
HANDSHAKE_SECONDS = 30.0
IDLE_SECONDS = 120.0
REQUEST_SECONDS = 300.0

Result = TypeVar("Result")

_log = logging.getLogger(__name__)
# aiohttp logs each garbled request, which attacks cause on purpose.
_log.addFilter(
    lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], http_exceptions.HttpProcessingError))
)


@dataclass(frozen=True)
class Reply:
    """A response. A `body` in pieces must come to `size` bytes, and if it raises `OSError` the connection is cut."""

    status: int
    body: bytes | AsyncIterator[bytes] = b""
    size: int | None = None
    content_type: str = "application/json"


# (a request, who sent it if the connection has TLS) -> the reply. It must not block.
Handler = Callable[[web.BaseRequest, Identity | None], Awaitable[Reply]]


@dataclass(frozen=True)
class Endpoint:
    """What serves one connection. With `credentials` it has TLS, and without them `caller` names its peer."""

    handle: Handler
    credentials: tuple[Signer, TrustRoots] | None = None
    caller: str = ""


async def read_body(request: web.BaseRequest, max_bytes: int) -> bytes | Reply:
    """Return a request's body, or else the reply that refuses it."""
    body = bytearray()
    if request.transport and request.headers.get("Expect", "").lower() == "100-continue":
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(IDLE_SECONDS):
                body += await request.content.readany()
            if len(body) > max_bytes:
                return Reply(413)
    except (web.RequestPayloadError, http_exceptions.HttpProcessingError):
        return Reply(400)
    return bytes(body)


async def in_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that may block, from a handler."""
    return await asyncio.wrap_future(_threads().submit(function, *arguments))


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_CONNECTIONS)  # They start as needed. With fewer, stalled calls could take them all.


class HttpServer:
    """Serves on `listener`. `route` is given each new connection, and may read from it what comes before TLS."""

    def __init__(self, listener: socket.socket, route: Callable[[socket.socket], Awaitable[Endpoint]]) -> None:
        self._listener = listener
        self._route = route
        self._limiter = ConnectionLimiter()
        self._stopping = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Start serving in the background, until the process ends. As a context manager, it stops with its block."""
        self._loop = self._runner.get_loop()
        self._listener.setblocking(False)
        self._thread.start()

    def __enter__(self) -> "HttpServer":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self) -> None:
        with self._listener, self._runner:
            self._runner.run(self._serve())

    async def _serve(self) -> None:
        loops = [asyncio.create_task(self._accept()), asyncio.create_task(self._close_overdue())]
        await self._stopping.wait()
        for task in loops:
            task.cancel()
        self._limiter.close_overdue(math.inf)

    async def _close_overdue(self) -> None:
        while True:
            await asyncio.sleep(IDLE_SECONDS / 100)
            self._limiter.close_overdue(time.monotonic())

    async def _accept(self) -> None:
        while True:
            try:
                sock, _ = await self._loop.sock_accept(self._listener)
            except ConnectionAbortedError:
                continue
            except OSError as error:  # It is out of files, for now.
                _log.warning("cannot take a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            self._limiter.add_handshake(asyncio.create_task(self._shake_hands(sock)))
            await self._limiter.room_for_handshake()

    async def _shake_hands(self, sock: socket.socket) -> None:
        transport = None
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                session = _Session(endpoint := await self._route(sock))
                context = endpoint.credentials and tls.context(*endpoint.credentials, is_server=True)
                transport, _ = await self._loop.connect_accepted_socket(session.protocol, sock, ssl=context)
            self._limiter.add_established(*session.establish(sock, transport))
        except BaseException as error:
            transport.abort() if transport else sock.close()
            if not isinstance(error, OSError):
                raise


class _Session:
    """The requests of one connection. None is handled before its peer has been identified."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._established = asyncio.Event()
        self._peer: Identity | None = None
        self._handle = endpoint.handle
        self.protocol = web.Server(
            self._respond,
            logger=_log,
            access_log=None,
            max_headers=MAX_HEADERS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=2**14,
            auto_decompress=False,
            lingering_time=0,  # A body that was refused is not read.
        )

    def establish(self, sock: socket.socket, transport: asyncio.Transport) -> tuple[str, Connection]:
        """Identify the peer. Returns the name that the connection counts towards, and the connection."""
        self._connection = Connection(sock, transport, time.monotonic() + IDLE_SECONDS)
        name = self._endpoint.caller
        if credentials := self._endpoint.credentials:
            try:
                self._peer = tls.identify(transport.get_extra_info("ssl_object"), credentials[1])
                name = f"{self._peer.public_key} to {credentials[0].node_id}"
            except tls.WrongPeer as error:
                _warn_once(f"A connection was refused, since {error}.")
                self._handle = partial(_refuse, tls.CERTIFICATE_ERROR if isinstance(error, tls.OutOfDate) else 403)
        self._established.set()
        return name, self._connection

    async def _respond(self, request: web.BaseRequest) -> web.StreamResponse:
        await self._established.wait()
        try:
            self._connection.allow(REQUEST_SECONDS)
            return await self._send(request, await self._handle(request, self._peer))
        except Exception as error:
            if not isinstance(error, OSError):
                _log.exception("a request failed")
            self._connection.transport.abort()
            return web.Response(status=500)

    async def _send(self, request: web.BaseRequest, reply: Reply) -> web.StreamResponse:
        headers = {"Content-Type": reply.content_type, "Server": "fedwitness"}
        # aiohttp closes a connection whose request was not read to its end, and TLS would then wait for the peer.
        self._connection.allow(IDLE_SECONDS if request.content.is_eof() else GRACE_SECONDS)
        if isinstance(reply.body, bytes):
            return web.Response(status=reply.status, body=reply.body, headers=headers)
        response = web.StreamResponse(status=reply.status, headers=headers | {"Content-Length": str(reply.size)})
        await response.prepare(request)
        self._connection.allow(math.inf)  # The peer is not to blame for the time that a piece takes to make.
        async for piece in reply.body:
            self._connection.allow(IDLE_SECONDS)
            await response.write(piece)
            self._connection.allow(math.inf)
        self._connection.allow(IDLE_SECONDS)
        return response


async def _refuse(status: int, request: web.BaseRequest, peer: Identity | None) -> Reply:
    return Reply(status)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    """Log a warning once. The end with the wrong clock may be the listener, which has no caller to raise to."""
    _log.warning("%s", message)
