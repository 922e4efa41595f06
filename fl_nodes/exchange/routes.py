"""Models move between nodes here: GET /models/SHA256, streamed from disk to disk."""

import errno
import http.client
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse

from fedwitness.chaincode.envelope import Identity, from_base64, read_identity, to_base64
from fedwitness.chaincode.records import FileRef
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.ledger_gateway.transport import tls
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.secure_socket import TlsError
from fedwitness.ledger_gateway.transport.serving import HttpServer

from ..defenses.contexts import Body as Body
from ..weights import UnusableModel
from .transfers import MAX_OPEN

# A transfer may take fetch_timeout, plus the time that its size needs at this rate.
MIN_BYTES_PER_SECOND = 16 * 1024

_PIECE_BYTES = 2**18
_MODEL = re.compile(r"/models/([0-9a-f]{64})")
_ENDS = "fedwitness.ends"
_NO_ROUTE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN)

# (caller, callee, the callee's address, timeout) -> a connection
Dial = Callable[[str, str, str, float], socket.socket]
# a fresh connection -> (the caller, if the way that it came tells; the callee)
Admit = Callable[[socket.socket], tuple[str | None, str]]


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
    # (digest, caller) -> where the file would be, if the caller has the right to it
    file_for: Callable[[str, Identity], Path | None]
    # (any other path, caller) -> its answer, if it has one
    answer: Callable[[str, Identity], Body | None] = lambda path, caller: None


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
        def greet(sock: socket.socket) -> tuple[socket.socket, str, dict[str, Any]]:
            caller_id, holder_id = admit(sock)
            if holder_id not in holders:
                raise ConnectionRefusedError(f"{holder_id} does not listen here")
            holder, peer = holders[holder_id], None
            if self.tls:
                sock, peer = tls.accept(sock, holder.signer, self.roots)
            caller_id = caller_id or (peer.node_id if peer else "")
            return sock, caller_id, {_ENDS: (caller_id, peer, holder)}

        return HttpServer(listener, _serve, greet, max_body=1)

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
                    raise UnusableModel("unreachable", f"its holder answered with status {response.status}")
                if response.length != size:
                    raise UnusableModel("wrong-digest", f"{response.length} bytes offered, not {size}")
                while piece := response.read(_PIECE_BYTES):
                    yield piece
                if response.length:
                    raise UnusableModel("unreachable", "the connection closed before the end of the file")
        except TimeoutError:
            raise UnusableModel("fetch-timeout", f"the transfer stalled for {self.fetch_timeout:g} s") from None
        except (ConnectionError, socket.gaierror) as error:
            raise UnusableModel("unreachable", f"the connection failed: {error}") from None
        except (TlsError, http.client.HTTPException) as error:
            raise UnusableModel("damaged", f"the stream was altered on its way: {error!r:.120}") from None
        except OSError as error:
            if error.errno not in _NO_ROUTE:
                raise
            raise UnusableModel("unreachable", f"the connection failed: {error}") from None


def file_body(path: Path | None) -> Body | None:
    return (path.stat().st_size, _pieces(path)) if path and path.is_file() else None


def _request_bytes(holder_id: str, path: str) -> bytes:
    return f"fedwitness GET {holder_id} {path.removeprefix('/models/')}".encode()


def _signer_of_request(authorization: str, holder_id: str, path: str) -> Identity | None:
    try:
        _, certificate, signature = authorization.split()
        caller = read_identity(from_base64(certificate))
        return caller if caller.has_signed(_request_bytes(holder_id, path), from_base64(signature)) else None
    except (ValueError, Refusal):
        return None


def _serve(environ: dict[str, Any], start_response: StartResponse) -> Iterable[bytes]:
    caller_id, caller, holder = environ[_ENDS]
    path, body = environ["PATH_INFO"], None
    caller = caller or _signer_of_request(environ.get("HTTP_AUTHORIZATION", ""), holder.signer.node_id, path)
    # The name that the interceptor was told must be true, or a node could slip past its selectors.
    if environ["REQUEST_METHOD"] == "GET" and caller and caller.node_id == caller_id:
        model = _MODEL.fullmatch(path)
        body = file_body(holder.file_for(model[1], caller)) if model else holder.answer(path, caller)
    if body is None:
        # One answer for all, so that it does not tell what a node holds.
        start_response("403 Forbidden", [("Content-Length", "0")])
        return []
    start_response("200 OK", [("Content-Type", "application/octet-stream"), ("Content-Length", str(body[0]))])
    return body[1]


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
