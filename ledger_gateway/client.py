"""A node's line to the gateway."""

import http.client
import json
import socket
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
from .transport.calling import Connections, open_socket

REPLY_SECONDS = 120.0
_RETRY_PAUSES = (0.05, 0.25, 1.0)

# (the gateway's address, timeout) -> a connection
DialGateway = Callable[[str, float], socket.socket]


class GatewayError(Exception):
    """No usable answer came. A transaction may have been committed even so; sending it again is safe."""


class Unsettled(GatewayError):
    """It may well work later."""


class CutOff(Unsettled):
    """The way to the gateway is blocked or broken."""


class NothingWritten(Unsettled):
    """The gateway could not reach the ledger, and knows that it sent nothing."""


@dataclass(frozen=True)
class Gateway:
    """All that a node must be told in order to trust a gateway."""

    address: str
    public_key: str | None
    ledger_id: str
    roots: TrustRoots


class GatewayClient:
    """Raises `Refusal` when the contract says no, and `GatewayError` when the outcome is unknown."""

    def __init__(
        self,
        gateway: Gateway,
        signer: Signer,
        connections: Connections,
        dial: DialGateway = open_socket,
        patience: float = REPLY_SECONDS,
        before_signing: Callable[[], None] = lambda: None,
    ) -> None:
        self.gateway = gateway
        self.signer = signer
        self.patience = patience
        self._connections = connections
        self._dial = dial
        self._before_signing = before_signing

    def clock(self) -> float:
        """The time by which a round is timed."""
        return time.monotonic()

    def submit(self, method: str, record: Record | dict[str, Any], private: Any = None) -> Receipt:
        self._before_signing()
        fields = record.model_dump() if isinstance(record, Record) else record
        envelope = self.signer.seal(self.gateway.ledger_id, method, fields)
        result = self.call(method, envelope=envelope, private=private)
        return Receipt(result["tx_id"], result["block"])

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        reply = self._post_with_retries(request, self.patience + params.get("wait", 0))
        match reply:
            case {"result": dict() as result}:
                return result
            case {"error": {"message": str() as message, "data": {"reason": str() as reason}}}:
                raise Refusal(reason, message)
            case {"error": {"message": str() as message, "code": jsonrpc.LEDGER_UNAVAILABLE}}:
                raise NothingWritten(f"{method} was not carried out: {message}")
            case {"error": {"message": str() as message, "code": jsonrpc.OUTCOME_UNKNOWN | jsonrpc.INTERNAL_ERROR}}:
                raise Unsettled(f"the gateway failed on {method}: {message}")
            case {"error": {"message": str() as message}}:
                raise GatewayError(f"the gateway failed on {method}: {message}")
        raise GatewayError(f"the gateway's reply to {method} is not JSON-RPC")

    def _post_with_retries(self, request: bytes, seconds: float) -> Any:
        pauses = iter(_RETRY_PAUSES)
        while True:
            try:
                return self._post(request, seconds)
            except (OSError, http.client.HTTPException, ValueError) as error:
                may_pass = not isinstance(error, tls.WrongPeer | ValueError)
                if not may_pass or (pause := next(pauses, None)) is None:
                    raise (CutOff if may_pass else GatewayError)(f"no answer from the gateway: {error}") from error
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
        sock = self._dial(self.gateway.address, self.patience)
        return tls.connect(sock, self.signer, self.gateway.roots, self.gateway.public_key)
