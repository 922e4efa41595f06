"""Models move between nodes here: GET /models/SHA256, streamed in pieces."""

import asyncio
import errno
import re
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from fedwitness.chaincode.envelope import Identity, from_base64, read_identity, to_base64
from fedwitness.chaincode.records import FileRef
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.ledger_gateway.transport import tls
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.response import BadResponse
from fedwitness.ledger_gateway.transport.serving import Endpoint, HttpServer, Reply, in_thread

from ..defenses.contexts import Body as Body
from ..weights import UnusableModel
from .transfers import MAX_OPEN

# A transfer may take fetch_timeout, plus the time that its size needs at this rate.
MIN_BYTES_PER_SECOND = 16 * 1024

_PIECE_BYTES = 2**18
_MODEL = re.compile(r"/models/([0-9a-f]{64})")
_BYTES = "application/octet-stream"
_NO_ROUTE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN)

# (caller, callee, the callee's address, timeout) -> a connection
Dial = Callable[[str, str, str, float], socket.socket]
# a fresh connection -> (the caller, if the way that it came tells; the callee)
Admit = Callable[[socket.socket], Awaitable[tuple[str | None, str]]]


class Forbidden(UnusableModel):
    """The answer to a request was that the file is not served."""


@dataclass(frozen=True)
class Remote:
    """Another node, as a caller must know it."""

    node_id: str
    public_key: str
    address: str


@dataclass(frozen=True)
class Holder:
    """A node that serves files."""

    signer: Signer
    # (digest, caller) -> where the file would be, if the caller has the right to it. It must not block.
    file_for: Callable[[str, Identity], Path | None]
    # (any other path, caller) -> its answer, if it has one
    answer: Callable[[str, Identity], Body | None] = lambda path, caller: None


def only(holder_id: str) -> Admit:
    """Return the `Admit` of a listener that serves one node, to callers that come directly."""

    async def admit(sock: socket.socket) -> tuple[None, str]:
        return None, holder_id

    return admit


@dataclass(frozen=True)
class Exchange:
    """Serves and fetches files. With `tls` off, a caller signs each request, so that rights still hold."""

    roots: TrustRoots
    tls: bool
    dial: Dial
    connections: Connections
    fetch_timeout: float
    most_open: int = MAX_OPEN

    def server(self, listener: socket.socket, admit: Admit, holders: Mapping[str, Holder]) -> HttpServer:
        async def route(sock: socket.socket) -> Endpoint:
            caller_id, holder_id = await admit(sock)
            if holder_id not in holders:
                raise ConnectionRefusedError(f"{holder_id} does not listen here")
            credentials = (holders[holder_id].signer, self.roots) if self.tls else None
            return Endpoint(partial(_serve, holders[holder_id], caller_id), credentials, f"{caller_id} to {holder_id}")

        return HttpServer(listener, route)

    def is_refusal(self, error: UnusableModel) -> bool:
        """Whether the holder itself denied the file, or sent another. Without TLS, a link could have forged either."""
        return self.tls and (isinstance(error, Forbidden) or error.reason == "wrong-digest")

    def download_file(self, me: Signer, holder: Remote, file: FileRef) -> Iterator[bytes]:
        """Yield what the holder offers as this file. Whoever takes it in checks its digest."""
        return self.download(me, holder, f"/models/{file.sha256}", file.size)

    def download(self, me: Signer, holder: Remote, path: str, size: int) -> Iterator[bytes]:
        """Yield exactly `size` bytes, or raise `UnusableModel`."""

        def connect() -> socket.socket:
            sock = self.dial(me.node_id, holder.node_id, holder.address, self.fetch_timeout)
            return tls.connect(sock, me, self.roots, holder.public_key) if self.tls else sock

        headers = {}
        if not self.tls:
            signature = me.sign(_request_bytes(holder.node_id, path))
            headers["Authorization"] = f"Signed {to_base64(me.identity.der)} {to_base64(signature)}"
        try:
            with self.connections.request(
                (me, holder.node_id),
                connect,
                path,
                headers=headers,
                silence=self.fetch_timeout,
                total=self.fetch_timeout + size / MIN_BYTES_PER_SECOND,
            ) as response:
                if response.status != 200:
                    fault = Forbidden if response.status == 403 else UnusableModel
                    raise fault("unreachable", f"its holder answered with status {response.status}")
                if response.length != size:
                    raise UnusableModel("wrong-digest", f"{response.length} bytes offered, not {size}")
                while piece := response.read(_PIECE_BYTES):
                    yield piece
        except TimeoutError:
            raise UnusableModel("fetch-timeout", f"the transfer stalled for {self.fetch_timeout:g} s") from None
        except (ConnectionError, socket.gaierror) as error:
            raise UnusableModel("unreachable", f"the connection failed: {error}") from None
        except (ssl.SSLError, BadResponse) as error:
            raise UnusableModel("damaged", f"the stream was altered on its way: {error!r:.120}") from None
        except OSError as error:
            if error.errno not in _NO_ROUTE:
                raise
            raise UnusableModel("unreachable", f"the connection failed: {error}") from None


def file_body(path: Path | None) -> Body | None:
    return (size := path.stat().st_size, _pieces(path, size)) if path and path.is_file() else None


def _request_bytes(holder_id: str, path: str) -> bytes:
    return f"fedwitness GET {holder_id} {path.removeprefix('/models/')}".encode()


def _signer_of_request(authorization: str, holder_id: str, path: str) -> Identity | None:
    try:
        _, certificate, signature = authorization.split()
        caller = read_identity(from_base64(certificate))
        return caller if caller.has_signed(_request_bytes(holder_id, path), from_base64(signature)) else None
    except (ValueError, Refusal):
        return None


async def _serve(holder: Holder, caller_id: str | None, request: web.BaseRequest, caller: Identity | None) -> Reply:
    path = request.path
    caller = caller or _signer_of_request(request.headers.get("Authorization", ""), holder.signer.node_id, path)
    # The name that the interceptor was told must be true, or a node could slip past its selectors.
    if request.method == "GET" and caller and caller_id in (None, caller.node_id):
        if model := _MODEL.fullmatch(path):
            if body := file_body(holder.file_for(model[1], caller)):
                return Reply(200, _read_at_once(body[1]), body[0], _BYTES)
        elif body := await in_thread(holder.answer, path, caller):
            return Reply(200, _read_in_threads(body[1]), body[0], _BYTES)
    return Reply(403)  # One answer for all, so that it does not tell what a node holds.


async def _read_at_once(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece
        if len(piece) == _PIECE_BYTES:  # Or a caller that is faster than the disk would hold up the others.
            await asyncio.sleep(0)


async def _read_in_threads(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    rest = iter(pieces)
    while (piece := await in_thread(next, rest, None)) is not None:
        yield piece


def _pieces(path: Path, size: int) -> Iterator[bytes]:
    # A kept connection holds on to a buffer as large as its largest piece, and small models come in crowds.
    piece_bytes = min(max(size // 16, _PIECE_BYTES // 4), _PIECE_BYTES)
    with path.open("rb", buffering=0) as file:
        while piece := file.read(piece_bytes):
            yield piece
