"""Answers JSON-RPC 2.0 requests (https://www.jsonrpc.org/specification), as bytes and with no I/O."""

import asyncio
import json
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic_core

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REFUSED = -32001
LEDGER_UNAVAILABLE = -32002
OUTCOME_UNKNOWN = -32003
ORDERER_REFUSED = -32004

MAX_BATCH = 100
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_BATCH_REPLY_BYTES = 16 * 2**20
MAX_VALUES = 2**20

Dispatch = Callable[[str, dict[str, Any] | list[Any]], Awaitable[Any]]

_log = logging.getLogger(__name__)


class RpcError(Exception):
    """Raised by a method to answer with this JSON-RPC error."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


def read_json(body: bytes) -> Any:
    """Parse JSON within limits, or raise `ValueError`.

    Values are counted first, since millions of tiny ones would take thirty times their size in memory.
    """
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"it holds more than {MAX_VALUES} commas and brackets")
    return pydantic_core.from_json(body, allow_inf_nan=False)  # Also bounds the nesting.


async def answer(body: bytes, dispatch: Dispatch) -> bytes | None:
    """Return the reply to a request or a batch, or None if it held only notifications."""
    try:
        message = read_json(body)
    except ValueError as error:
        return _encode(_failure(None, RpcError(PARSE_ERROR, f"Parse error: {error}")))
    if not isinstance(message, list):
        return _encode(await _answer_one(message, dispatch)) or None
    if not 1 <= len(message) <= MAX_BATCH:
        return _encode(_failure(None, RpcError(INVALID_REQUEST, f"A batch holds 1 to {MAX_BATCH} requests")))
    replies: list[bytes] = []
    for request in message:
        await asyncio.sleep(0)  # Other callers take their turns.
        has_room = sum(map(len, replies)) < MAX_BATCH_REPLY_BYTES
        replies.append(_encode(await _answer_one(request, dispatch if has_room else _refuse_for_size)))
    return b"[%s]" % b",".join(filter(None, replies)) if any(replies) else None


def _encode(reply: dict[str, Any] | None) -> bytes:
    return json.dumps(reply, separators=(",", ":")).encode() if reply else b""


async def _refuse_for_size(method: str, params: object) -> None:
    raise RpcError(INVALID_REQUEST, f"Not carried out: the batch's replies are past {MAX_BATCH_REPLY_BYTES} bytes")


async def _answer_one(request: Any, dispatch: Dispatch) -> dict[str, Any] | None:
    if not isinstance(request, dict) or not _is_id(request.get("id")):
        return _failure(None, RpcError(INVALID_REQUEST, "Invalid Request"))
    request_id, method, params = request.get("id"), request.get("method"), request.get("params", {})
    if request.get("jsonrpc") != "2.0" or not isinstance(method, str) or not isinstance(params, dict | list):
        return _failure(request_id, RpcError(INVALID_REQUEST, "Invalid Request"))
    try:
        reply = {"jsonrpc": "2.0", "result": await dispatch(method, params), "id": request_id}
    except RpcError as error:
        reply = _failure(request_id, error)
    except Exception as error:
        _log.exception("%r failed", method)
        reply = _failure(request_id, RpcError(INTERNAL_ERROR, f"Internal error: {error}"))
    return reply if "id" in request else None


def _is_id(value: Any) -> bool:
    return value is None or type(value) in (str, int) or (type(value) is float and math.isfinite(value))


def _failure(request_id: Any, error: RpcError) -> dict[str, Any]:
    details = {"code": error.code, "message": str(error)} | ({"data": error.data} if error.data else {})
    return {"jsonrpc": "2.0", "error": details, "id": request_id}
