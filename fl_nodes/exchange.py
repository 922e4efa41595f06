"""Models move between nodes here: GET /models/SHA256, streamed from disk to disk."""

import hashlib
import http.client
import re
import socket
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from wsgiref.types import StartResponse

from fedwitness.chaincode.envelope import Identity, from_base64, read_identity, to_base64
from fedwitness.chaincode.records import ModelRecord
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.ledger_gateway.transport import tls
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.serving import HttpServer

from .weights import UnusableModel

# A transfer may take fetch_timeout, plus the time that its size needs at this rate.
MIN_BYTES_PER_SECOND = 16 * 1024

_PIECE_BYTES = 2**18
_PATH = re.compile(r"/models/([0-9a-f]{64})")
_ENDS = "fedwitness.ends"
_CLOSED = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)

# (caller, callee, the callee's address, timeout) -> a connection
Dial = Callable[[str, str, str, float], socket.socket]
# a fresh connection -> (caller, callee)
Admit = Callable[[socket.socket], tuple[str, str]]


@dataclass(frozen=True)
class Holder:
    signer: Signer
    # (digest, caller) -> where the file would be, if the caller has the right to it
    file_for: Callable[[str, Identity], Path | None]


@dataclass(frozen=True)
class Exchange:
    """With `tls` off, a caller signs each request instead, so rights hold though content is open."""

    roots: TrustRoots
    tls: bool
    dial: Dial
    connections: Connections
    fetch_timeout: float

    def server(self, listener: socket.socket, admit: Admit, holders: Mapping[str, Holder]) -> HttpServer:
        def greet(sock: socket.socket) -> tuple[socket.socket, dict[str, Any]]:
            caller_id, holder_id = admit(sock)
            if holder_id not in holders:
                raise ConnectionRefusedError(f"{holder_id} does not listen here")
            holder, peer = holders[holder_id], None
            if self.tls:
                sock, peer = tls.accept(sock, holder.signer, self.roots)
            return sock, {_ENDS: (caller_id, peer, holder)}

        return HttpServer(listener, _serve_model, greet, max_body=1)

    def fetch(self, me: Signer, record: ModelRecord, holder_key: str, address: str, into: Path) -> None:
        """Write the file that `record` describes to `into`, or raise `UnusableModel`."""

        def connect() -> socket.socket:
            sock = self.dial(me.node_id, record.node_id, address, self.fetch_timeout)
            return tls.connect(sock, me, self.roots, holder_key) if self.tls else sock

        digest = hashlib.sha256()
        with into.open("wb") as file:
            # The pieces come from a generator, so a full disk here is never taken for a failed transfer.
            for piece in self._download(me, record, connect):
                digest.update(piece)
                file.write(piece)
        if (found := digest.hexdigest()) != record.sha256:
            raise UnusableModel("wrong-digest", f"the bytes received hash to {found}, not {record.sha256}")

    def _download(self, me: Signer, record: ModelRecord, connect: Callable[[], socket.socket]) -> Iterator[bytes]:
        headers = {}
        if not self.tls:
            signature = me.sign(_request_bytes(record.node_id, record.sha256))
            headers["Authorization"] = f"Signed {to_base64(me.identity.der)} {to_base64(signature)}"
        try:
            with self.connections.request(
                (me, record.node_id),
                connect,
                f"/models/{record.sha256}",
                headers=headers,
                silence=self.fetch_timeout,
                total=self.fetch_timeout + record.size / MIN_BYTES_PER_SECOND,
            ) as response:
                if response.status != 200:
                    raise UnusableModel("unreachable", f"its holder answered with status {response.status}")
                if response.length != record.size:
                    raise UnusableModel("wrong-digest", f"{response.length} bytes offered, not {record.size}")
                while piece := response.read(_PIECE_BYTES):
                    yield piece
                if response.length:
                    raise UnusableModel("unreachable", "the connection closed before the end of the file")
        except TimeoutError:
            raise UnusableModel("fetch-timeout", f"the transfer stalled for {self.fetch_timeout:g} s") from None
        except (*_CLOSED, ssl.SSLCertVerificationError, ConnectionError, socket.gaierror) as error:
            raise UnusableModel("unreachable", f"the connection failed: {error}") from None
        except (ssl.SSLError, http.client.HTTPException) as error:
            raise UnusableModel("damaged", f"the stream was altered on its way: {error!r:.120}") from None


def _request_bytes(holder_id: str, sha256: str) -> bytes:
    return f"fedwitness GET {holder_id} {sha256}".encode()


def _signer_of_request(authorization: str, holder_id: str, sha256: str) -> Identity | None:
    try:
        _, certificate, signature = authorization.split()
        caller = read_identity(from_base64(certificate))
        return caller if caller.has_signed(_request_bytes(holder_id, sha256), from_base64(signature)) else None
    except (ValueError, Refusal):
        return None


def _serve_model(environ: dict[str, Any], start_response: StartResponse) -> Iterable[bytes]:
    caller_id, caller, holder = environ[_ENDS]
    path = None
    if environ["REQUEST_METHOD"] == "GET" and (wanted := _PATH.fullmatch(environ["PATH_INFO"])):
        sha256 = wanted[1]
        authorization = environ.get("HTTP_AUTHORIZATION", "")
        caller = caller or _signer_of_request(authorization, holder.signer.node_id, sha256)
        # The name that the interceptor was told must be true, or a node could slip past its selectors.
        if caller and caller.node_id == caller_id:
            path = holder.file_for(sha256, caller)
    if path is None or not path.is_file():
        # One answer for both, so that it does not tell what a node holds.
        start_response("403 Forbidden", [("Content-Length", "0")])
        return []
    size = str(path.stat().st_size)
    start_response("200 OK", [("Content-Type", "application/octet-stream"), ("Content-Length", size)])
    return _pieces(path.open("rb"))


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
