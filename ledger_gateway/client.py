"""The JSON-RPC client with which a node calls its gateway."""

import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedwitness.chaincode.records import Record
from fedwitness.chaincode.refusal import Refusal

from . import jsonrpc
from .identity import Signer, TrustRoots
from .ledger import Receipt
from .transport import tls
from .transport.addresses import open_socket
from .transport.calling import Connections
from .transport.response import BadResponse

REPLY_SECONDS = 120.0
# Well under the number of connections at which a gateway starts to close those of one caller.
_MOST_AT_ONCE = 64
_RETRY_PAUSES = (0.05, 0.25, 1.0)

# (the gateway's address, timeout) -> a connection
DialGateway = Callable[[str, float], socket.socket]


class GatewayError(Exception):
    """The gateway gave no usable answer. A transaction may have been committed even so; sending it again is safe."""


class TransientError(GatewayError):
    """A transient failure: the same call may succeed later."""


class GatewayUnreachable(TransientError):
    """The gateway could not be reached, or the connection broke."""


class NothingWritten(TransientError):
    """The gateway could not reach the ledger, and knows that it sent nothing."""


@dataclass(frozen=True)
class Gateway:
    """A gateway's address, and what a node needs in order to trust it."""

    address: str
    public_key: str | None
    ledger_id: str
    roots: TrustRoots


class GatewayClient:
    """Submits one node's transactions and queries to a gateway.

    Raises `Refusal` if the contract refuses, and `GatewayError` if the outcome is unknown. `timeout` is the number
    of seconds to wait for a reply.
    """

    def __init__(
        self,
        gateway: Gateway,
        signer: Signer,
        connections: Connections,
        dial: DialGateway = open_socket,
        timeout: float = REPLY_SECONDS,
        before_signing: Callable[[], None] = lambda: None,
    ) -> None:
        self.gateway = gateway
        self.signer = signer
        self.timeout = timeout
        self._connections = connections
        self._dial = dial
        self._before_signing = before_signing
        self._turns = threading.Semaphore(_MOST_AT_ONCE)

    def clock(self) -> float:
        """Return the time, in seconds, by which a round's deadlines are measured."""
        return time.monotonic()

    def submit(self, method: str, record: Record | dict[str, Any], private: Any = None) -> Receipt:
        """Sign a record, send it, and wait until it is committed."""
        self._before_signing()
        fields = record.model_dump() if isinstance(record, Record) else record
        envelope = self.signer.seal(self.gateway.ledger_id, method, fields)
        result = self.call(method, envelope=envelope, private=private)
        return Receipt(result["tx_id"], result["block"])

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        """Call a JSON-RPC method and return its result. A broken connection is retried a few times."""
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        reply = self._post_with_retries(request, self.timeout + params.get("wait", 0))
        match reply:
            case {"result": dict() as result}:
                return result
            case {"error": {"message": str() as message, "data": {"reason": str() as reason}}}:
                raise Refusal(reason, message)
            case {"error": {"message": str() as message, "code": jsonrpc.LEDGER_UNAVAILABLE}}:
                raise NothingWritten(f"{method} was not carried out: {message}")
            case {"error": {"message": str() as message, "code": jsonrpc.OUTCOME_UNKNOWN | jsonrpc.INTERNAL_ERROR}}:
                raise TransientError(f"the gateway failed on {method}: {message}")
            case {"error": {"message": str() as message}}:
                raise GatewayError(f"the gateway failed on {method}: {message}")
        raise GatewayError(f"the gateway's reply to {method} is not JSON-RPC")

    def _post_with_retries(self, request: bytes, seconds: float) -> Any:
        pauses = iter(_RETRY_PAUSES)
        while True:
            try:
                with self._turns:
                    return self._post(request, seconds)
            except (OSError, BadResponse, ValueError) as error:
                is_transient = not isinstance(error, tls.WrongPeer | ValueError)
                if not is_transient or (pause := next(pauses, None)) is None:
                    raise (GatewayUnreachable if is_transient else GatewayError)(
                        f"no answer from the gateway: {error}"
                    ) from error
                time.sleep(pause)

    def _post(self, request: bytes, seconds: float) -> Any:
        with self._connections.request(
            (self.signer, self.gateway, self._dial),
            self._connect,
            "/",
            body=request,
            headers={"Content-Type": "application/json"},
            silence=seconds,
            total=seconds,
        ) as response:
            if response.status != 200:
                raise ValueError(f"HTTP status {response.status}")
            if response.length is None or response.length > jsonrpc.MAX_MESSAGE_BYTES:
                raise ValueError(f"a reply must state a length of at most {jsonrpc.MAX_MESSAGE_BYTES} bytes")
            return jsonrpc.read_json(response.read())

    def _connect(self) -> socket.socket:
        sock = self._dial(self.gateway.address, self.timeout)
        return tls.connect(sock, self.signer, self.gateway.roots, self.gateway.public_key)
