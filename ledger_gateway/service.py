"""The gateway, which serves the contract's methods as JSON-RPC over mutual TLS. It holds no node's key."""

import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any
from wsgiref.types import StartResponse

from cheroot.errors import MaxSizeExceeded
from pydantic import Field

from fedwitness.chaincode.envelope import TRANSACTIONS, Envelope, Identity, to_base64
from fedwitness.chaincode.queries import QUERIES, MetadataQuery
from fedwitness.chaincode.records import Strict, Whole
from fedwitness.chaincode.refusal import Refusal, parse

from . import jsonrpc
from .identity import Signer, TrustRoots
from .jsonrpc import RpcError
from .ledger import Ledger, LedgerUnavailable, OrdererRefused, OutcomeUnknown
from .transport import tls
from .transport.serving import HttpServer

MAX_WAIT_SECONDS = 60
MAX_BATCH = 16
LARGE_BYTES = 64 * 1024

_CALLER = "fedwitness.caller"
_TOO_LARGE = "413 Content Too Large"  # The one status after which the body is not read.
# For each query that can wait, the part of its answer that it waits for.
_AWAITED = {"taskGet": "task", "nodeGet": "join", "metadataGet": "records"}

# (the reader's node id, a record of the round that it asked about) -> what the operator shows it, if anything
RecordFilter = Callable[[str, Envelope], Envelope | None]


class _Submission(Strict):
    envelope: dict[str, Any]
    private: dict[str, Any] | None = None


class _Poll(Strict):
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = 0
    after_block: Annotated[Whole, Field(ge=0)] | None = None
    at_least: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 1


def gateway_server(
    listener: socket.socket, ledger: Ledger, me: Signer, roots: TrustRoots, show: RecordFilter | None = None
) -> HttpServer:
    """Build the gateway's HTTP server on `listener`. The caller starts it."""

    def handshake(sock: socket.socket) -> tuple[socket.socket, str, dict[str, Any]]:
        secured, caller = tls.accept(sock, me, roots)
        return secured, caller.public_key, {_CALLER: caller}

    # One large request at a time for each caller, so that more connections do not let it take more memory.
    large_request_of: dict[str, object] = {}

    def respond(environ: dict[str, Any]) -> tuple[str, bytes]:
        caller, token, length = environ[_CALLER], object(), int(environ.get("CONTENT_LENGTH") or 0)
        is_large = environ["wsgi.input_terminated"] or length > LARGE_BYTES
        if length < 0 or (is_large and large_request_of.setdefault(caller.public_key, token) is not token):
            return _TOO_LARGE, b""
        try:
            try:
                body = b"".join(iter(partial(environ["wsgi.input"].read, LARGE_BYTES), b""))
            except (ValueError, MaxSizeExceeded):  # Of chunks. No more of this connection can be read.
                return _TOO_LARGE, b""
            if (environ["REQUEST_METHOD"], environ["PATH_INFO"]) != ("POST", "/"):
                return "405 Method Not Allowed" if environ["PATH_INFO"] == "/" else "404 Not Found", b""
            reply = jsonrpc.answer(body, _Session(ledger, caller, show).dispatch)
            return ("200 OK", reply) if reply else ("204 No Content", b"")
        finally:
            if is_large:
                del large_request_of[caller.public_key]

    def app(environ: dict[str, Any], start_response: StartResponse) -> Iterable[bytes]:
        status, reply = respond(environ)
        start_response(status, [("Content-Type", "application/json"), ("Content-Length", str(len(reply)))])
        return [reply]

    return HttpServer(listener, app, handshake, max_body=jsonrpc.MAX_MESSAGE_BYTES)


class _Session:
    """Dispatches the calls of one HTTP request.

    Waits count from its start, so a batch of polls is no slower than one.
    """

    def __init__(self, ledger: Ledger, caller: Identity, show: RecordFilter | None = None) -> None:
        self._ledger = ledger
        self._caller = caller
        self._show = show
        self._started = time.monotonic()

    def dispatch(self, method: str, params: dict[str, Any] | list[Any]) -> dict[str, Any]:
        if method != "ledgerInfo" and method not in TRANSACTIONS and method not in QUERIES:
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, "Method not found")
        if params and (isinstance(params, list) or method == "ledgerInfo"):
            raise RpcError(jsonrpc.INVALID_PARAMS, "Invalid params: give them by name, and ledgerInfo none")
        try:
            if method == "ledgerInfo":
                return {"ledger_id": self._ledger.ledger_id, "last_block": self._ledger.last_block}
            if method in TRANSACTIONS:
                return self._submit(method, parse(_Submission, dict(params)))
            return self._query(method, dict(params))
        except Refusal as refusal:
            code = jsonrpc.INVALID_PARAMS if refusal.reason == "malformed" else jsonrpc.REFUSED
            raise RpcError(code, str(refusal), {"reason": refusal.reason}) from None
        except LedgerUnavailable as error:
            raise RpcError(jsonrpc.LEDGER_UNAVAILABLE, f"the ledger is unavailable: {error}") from None
        except OrdererRefused as error:
            raise RpcError(jsonrpc.ORDERER_REFUSED, f"nothing was written: {error}") from None
        except OutcomeUnknown as error:
            raise RpcError(jsonrpc.OUTCOME_UNKNOWN, f"the outcome is unknown: {error}") from None

    def _submit(self, method: str, submission: _Submission) -> dict[str, Any]:
        if submission.envelope.get("method") != method:
            raise Refusal("malformed", f"the envelope was not signed for {method}")
        if submission.envelope.get("certificate") != to_base64(self._caller.der):
            raise Refusal("wrong-signer", "a node submits only the records that it signed itself")
        return asdict(self._ledger.submit(submission.envelope, submission.private))

    def _query(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if method not in _AWAITED:
            return self._ledger.evaluate(method, params, self._caller)
        poll = parse(_Poll, {name: params.pop(name) for name in _Poll.model_fields if name in params})
        if poll.after_block is not None:
            if method != "metadataGet":
                raise Refusal("malformed", "only metadataGet takes after_block")
            return self._follow(parse(MetadataQuery, params), poll.after_block, poll)
        while True:
            seen = self._ledger.last_block
            try:
                found = self._ledger.evaluate(method, params, self._caller)
                if method == "metadataGet":
                    found["records"] = self._visible(found["records"], params.get("round_id"))
                if found[_AWAITED[method]] or found.get("bookmark") or not self._left(poll.wait):
                    return found | {"through_block": seen}
            except Refusal as refusal:
                if refusal.reason != "no-task" or not self._left(poll.wait):
                    raise
            self._ledger.wait_for_block(seen, self._left(poll.wait))

    def _follow(self, query: MetadataQuery, after: int, poll: _Poll) -> dict[str, Any]:
        """Return the records committed since block `after`, so that following a round reads each only once."""
        found: list[Envelope] = []
        while True:
            envelopes, after = self._ledger.committed_after(after)
            found += self._visible(list(filter(query.matches, envelopes)), query.round_id)
            if len(found) >= poll.at_least or not self._left(poll.wait):
                break
            self._ledger.wait_for_block(after, self._left(poll.wait))
        # Reading blocks checks no rights, so make a query that the contract refuses to a non-member.
        self._ledger.evaluate("nodeGet", {"task_id": query.task_id, "node_id": "none"}, self._caller)
        return {"records": found, "bookmark": None, "through_block": after}

    def _visible(self, envelopes: list[Envelope], round_id: int | None) -> list[Envelope]:
        if round_id is None or self._show is None:
            return envelopes
        return [shown for envelope in envelopes if (shown := self._show(self._caller.node_id, envelope))]

    def _left(self, wait: float) -> float:
        return max(0.0, self._started + wait - time.monotonic())
