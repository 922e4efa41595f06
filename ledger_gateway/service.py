"""The gateway, which serves the contract's methods as JSON-RPC over mutual TLS. It holds no node's key."""

import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from aiohttp import web
from pydantic import Field

from fedwitness.chaincode.envelope import TRANSACTIONS, Envelope, Identity, to_base64
from fedwitness.chaincode.queries import QUERIES, MetadataQuery
from fedwitness.chaincode.records import Strict, Whole
from fedwitness.chaincode.refusal import Refusal, parse

from . import jsonrpc
from .block_feed import BlockFeed, BlocksQuery
from .identity import Signer, TrustRoots
from .jsonrpc import RpcError
from .ledger import Ledger, LedgerUnavailable, OrdererRefused, OutcomeUnknown
from .transport.serving import Endpoint, HttpServer, Reply, in_thread, read_body

MAX_WAIT_SECONDS = 60
MAX_BATCH = 16
LARGE_BYTES = 64 * 1024

# For each query that can wait, the part of its answer that it waits for.
_AWAITED = {"taskGet": "task", "endGet": "finish", "nodeGet": "join", "metadataGet": "records"}

Result = TypeVar("Result")
# (the reader's node id, a record of the round that it asked about) -> what the operator shows it, if anything
RecordFilter = Callable[[str, Envelope], Envelope | None]


class _Submission(Strict):
    envelope: dict[str, Any]
    private: dict[str, Any] | None = None


class _Poll(Strict):
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = 0
    after_block: Annotated[Whole, Field(ge=0)] | None = None
    at_least: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 1


_POLL_FIELDS = tuple(_Poll.model_fields)


def gateway_server(
    listener: socket.socket,
    ledger: Ledger,
    me: Signer,
    roots: TrustRoots,
    show: RecordFilter | None = None,
    feed: BlockFeed | None = None,
) -> HttpServer:
    """Build the gateway's HTTP server on `listener`. The caller starts it. With a `feed`, it also hands out blocks."""
    # One large request at a time for each caller, so that more connections do not let it take more memory.
    with_large_request: set[str] = set()

    async def respond(request: web.BaseRequest, caller: Identity | None) -> Reply:
        assert caller
        length = request.content_length
        is_large = request.body_exists if length is None else length > LARGE_BYTES
        if is_large and ((length or 0) > jsonrpc.MAX_MESSAGE_BYTES or caller.public_key in with_large_request):
            return Reply(413)
        try:
            if is_large:
                with_large_request.add(caller.public_key)
            return await _answer(request, _Session(ledger, caller, show, feed))
        finally:
            if is_large:
                with_large_request.remove(caller.public_key)

    async def route(sock: socket.socket) -> Endpoint:
        return Endpoint(respond, (me, roots))

    return HttpServer(listener, route)


async def _answer(request: web.BaseRequest, session: "_Session") -> Reply:
    if isinstance(body := await read_body(request, jsonrpc.MAX_MESSAGE_BYTES), Reply):
        return body
    if (request.method, request.path) != ("POST", "/"):
        return Reply(405 if request.path == "/" else 404)
    reply = await jsonrpc.answer(body, session.dispatch)
    return Reply(200, reply) if reply else Reply(204)


class _Session:
    """Dispatches the calls of one HTTP request.

    Waits count from its start, so a batch of polls is no slower than one.
    """

    def __init__(
        self, ledger: Ledger, caller: Identity, show: RecordFilter | None = None, feed: BlockFeed | None = None
    ) -> None:
        self._feed = feed
        self._ledger = ledger
        self._caller = caller
        self._show = show
        self._started = time.monotonic()

    async def dispatch(self, method: str, params: dict[str, Any] | list[Any]) -> dict[str, Any]:
        feed = self._feed if method == "blocksGet" else None
        if not feed and method != "ledgerInfo" and method not in TRANSACTIONS and method not in QUERIES:
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, "Method not found")
        if params and (isinstance(params, list) or method == "ledgerInfo"):
            raise RpcError(jsonrpc.INVALID_PARAMS, "Invalid params: give them by name, and ledgerInfo none")
        try:
            if method == "ledgerInfo":
                return {"ledger_id": self._ledger.ledger_id, "last_block": self._ledger.last_block}
            if feed:
                return await self._blocks(feed, parse(BlocksQuery, dict(params)))
            if method in TRANSACTIONS:
                return await self._submit(method, parse(_Submission, dict(params)))
            return await self._query(method, dict(params))
        except Refusal as refusal:
            code = jsonrpc.INVALID_PARAMS if refusal.reason == "malformed" else jsonrpc.REFUSED
            raise RpcError(code, str(refusal), {"reason": refusal.reason}) from None
        except LedgerUnavailable as error:
            raise RpcError(jsonrpc.LEDGER_UNAVAILABLE, f"the ledger is unavailable: {error}") from None
        except OrdererRefused as error:
            raise RpcError(jsonrpc.ORDERER_REFUSED, f"nothing was written: {error}") from None
        except OutcomeUnknown as error:
            raise RpcError(jsonrpc.OUTCOME_UNKNOWN, f"the outcome is unknown: {error}") from None

    async def _submit(self, method: str, submission: _Submission) -> dict[str, Any]:
        if submission.envelope.get("method") != method:
            raise Refusal("malformed", f"the envelope was not signed for {method}")
        if submission.envelope.get("certificate") != to_base64(self._caller.der):
            raise Refusal("wrong-signer", "a node submits only the records that it signed itself")
        return vars(await self._call(self._ledger.submit, submission.envelope, submission.private))

    async def _query(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        evaluate = partial(self._call, self._ledger.evaluate, method, params, self._caller)
        if method not in _AWAITED:
            return await evaluate()
        poll = parse(_Poll, {name: params.pop(name) for name in _POLL_FIELDS if name in params})
        if poll.after_block is not None:
            if method != "metadataGet":
                raise Refusal("malformed", "only metadataGet takes after_block")
            return await self._follow(parse(MetadataQuery, params), poll.after_block, poll)
        while True:
            seen = self._ledger.last_block
            try:
                found = await evaluate()
                if method == "metadataGet":
                    found["records"] = await self._visible(found["records"], params.get("round_id"))
                if found[_AWAITED[method]] or found.get("bookmark") or not self._left(poll.wait):
                    return found | {"through_block": seen}
            except Refusal as refusal:
                if refusal.reason != "no-task" or not self._left(poll.wait):
                    raise
            await self._ledger.wait_for_block(seen, self._left(poll.wait))

    async def _follow(self, query: MetadataQuery, after: int, poll: _Poll) -> dict[str, Any]:
        """Return the records committed since block `after`, so that following a round reads each only once."""
        found: list[Envelope] = []
        while True:
            envelopes, after = self._ledger.committed_after(after)
            found += await self._visible(list(filter(query.matches, envelopes)), query.round_id)
            if len(found) >= poll.at_least or not self._left(poll.wait):
                break
            await self._ledger.wait_for_block(after, self._left(poll.wait))
        # Reading blocks checks no rights, so make a query that the contract refuses to a non-member.
        await self._call(self._ledger.evaluate, "nodeGet", {"task_id": query.task_id, "node_id": "none"}, self._caller)
        return {"records": found, "bookmark": None, "through_block": after}

    async def _blocks(self, feed: BlockFeed, query: BlocksQuery) -> dict[str, Any]:
        if query.first > (seen := self._ledger.last_block):
            await self._ledger.wait_for_block(seen, self._left(min(query.wait, MAX_WAIT_SECONDS)))
        return await in_thread(feed.page, query.first, self._caller)

    async def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        return await in_thread(method, *arguments) if self._ledger.is_remote else method(*arguments)

    async def _visible(self, envelopes: list[Envelope], round_id: int | None) -> list[Envelope]:
        if round_id is None or not envelopes or (show := self._show) is None:
            return envelopes
        return await in_thread(list, filter(None, map(partial(show, self._caller.node_id), envelopes)))

    def _left(self, wait: float) -> float:
        return max(0.0, self._started + wait - time.monotonic())
