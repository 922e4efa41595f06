"""Calls to an EVM node, which may limit their rate. Needs the extra `evm`."""

import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

from web3 import HTTPProvider, Web3
from web3.eth import Eth
from web3.exceptions import TransactionNotFound, Web3Exception, Web3RPCError

Result = TypeVar("Result")

RATE_LIMIT_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)
OUTAGE_PAUSES = (0.25, 0.5, 1.0)

# -32005 is "limit exceeded" in EIP-1474. Not every provider uses it.
_RATE_LIMIT_CODES = (-32005, HTTPStatus.TOO_MANY_REQUESTS)
_RATE_LIMIT_WORDS = re.compile(r"rate.?limit|too many requests|request (rate|limit)|per second", re.IGNORECASE)


class EvmError(Exception):
    """A call to an EVM node failed. The message never holds the node's URL, which often has an access key in it."""


class EvmNode:
    """Calls an EVM node, with retries, and keeps its URL out of error messages."""

    def __init__(self, node: Any) -> None:
        """`node` is an HTTP URL or a web3 provider."""
        self._secret_parts = re.findall(r"[^/?&=:@.]{8,}", node) if isinstance(node, str) else []
        if isinstance(node, str):
            if not node.startswith(("http://", "https://")):
                raise EvmError("the EVM node's URL must start with http:// or https://")
            # web3's own retries come too fast for a rate limit, and miss one that is a JSON-RPC error.
            node = HTTPProvider(node, request_kwargs={"timeout": 30}, exception_retry_configuration=None)
        self._eth = Web3(node).eth

    def ask(self, call: Callable[[Eth], Result]) -> Result:
        """Make the call, and retry after a rate limit or an outage. Raises `EvmError`."""
        rate_limit_pauses, outage_pauses = iter(RATE_LIMIT_PAUSES), iter(OUTAGE_PAUSES)
        while True:
            try:
                return call(self._eth)
            except (OSError, Web3Exception, ValueError, TypeError, KeyError) as error:
                if _is_rate_limit(error):
                    pause = next(rate_limit_pauses, None)
                else:
                    pause = next(outage_pauses, None) if isinstance(error, OSError) else None
                if pause is None:
                    raise EvmError(self._explain(error)) from None
            time.sleep(pause)

    def find(self, call: Callable[[Eth], Result]) -> Result | None:
        """Like `ask`, but return None if the node does not have the transaction or receipt."""

        def or_none(eth: Eth) -> Result | None:
            try:
                return call(eth)
            except TransactionNotFound:
                return None

        return self.ask(or_none)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, Web3RPCError):
            said = error.message
            for part in self._secret_parts:  # A node may repeat the URL that it was asked at.
                said = said.replace(part, "...")
            return f"the EVM node answered with an error: {said:.300}"
        if _is_rate_limit(error):
            return "the EVM node limits the rate of requests (HTTP status 429)"
        cause = f"HTTP status {status}" if (status := _http_status(error)) else type(error).__name__
        return f"the EVM node gave no usable answer ({cause}). Check its URL"


def _http_status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_rate_limit(error: Exception) -> bool:
    if not isinstance(error, Web3RPCError):
        return _http_status(error) == HTTPStatus.TOO_MANY_REQUESTS
    said: Any = error.rpc_response and error.rpc_response.get("error")
    has_the_code = isinstance(said, dict) and said.get("code") in _RATE_LIMIT_CODES
    return has_the_code or bool(_RATE_LIMIT_WORDS.search(error.message))
