"""Connects a deployed node to the gateway and to other nodes, which may be down for a while."""

import errno
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from fedwitness.chaincode.records import Record
from fedwitness.fl_nodes.exchange.routes import Exchange
from fedwitness.interceptor.preamble import encode
from fedwitness.ledger_gateway.client import Gateway, GatewayClient, GatewayError, TransientError
from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.ledger_gateway.ledger import Receipt
from fedwitness.ledger_gateway.transport.addresses import open_socket
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.tls import OutOfDate

from ..errors import BadSetting, InputError
from ..runs.folder import replacing, write_json
from ..settings.section import host_and_port
from .config import NodeConfig
from .private_files import reading
from .status import Status

# Longer than a gateway waits for Fabric.
_REPLY_SECONDS = 60.0
_RETRY_SECONDS = 1.0

Result = TypeVar("Result")


class SubmissionObserver(Protocol):
    """Sees each record before a node signs it, and may hold it back or raise. Then it sees the receipt."""

    def before_submitting(self, fields: dict[str, Any]) -> None: ...

    def add_receipt(self, receipt: Receipt) -> None: ...


class RetryingGatewayClient(GatewayClient):
    """A gateway client that retries for as long as it takes. Its clock stops meanwhile, so no round times out."""

    def __init__(self, gateway: Gateway, signer: Signer, status: Status, pin: "_LedgerPin") -> None:
        super().__init__(gateway, signer, Connections(), timeout=_REPLY_SECONDS)
        self.observer: SubmissionObserver | None = None
        self._status = status
        self._pin = pin
        self._lock = threading.Lock()
        self._lost_at: float | None = None
        self._lost_seconds = self._regained_at = 0.0

    def clock(self) -> float:
        with self._lock:
            return (self._lost_at or time.monotonic()) - self._lost_seconds

    def submit(self, method: str, record: Record | dict[str, Any], private: Any = None) -> Receipt:
        if self.observer:
            self.observer.before_submitting(dict(record))
        self._pin.add_receipt(receipt := super().submit(method, record, private))
        if self.observer:
            self.observer.add_receipt(receipt)
        return receipt

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        return self.retrying(partial(super().call, method, **params))

    def retrying(self, job: Callable[[], Result]) -> Result:
        """Call `job` until the gateway settles it. After an outage, first check that the ledger is the same."""
        while True:
            asked = time.monotonic()
            try:
                if self._lost_at:
                    self._pin.require_same_ledger()
                    self._set_trouble(None, asked)
                return job()
            except TransientError as error:
                self._set_trouble(f"{self.gateway.address}: {error}", asked)
            time.sleep(_RETRY_SECONDS)

    def _set_trouble(self, trouble: str | None, asked: float) -> None:
        with self._lock:
            if trouble and not self._lost_at:
                self._lost_at = max(asked, self._regained_at)
            elif self._lost_at and not trouble:
                self._regained_at = time.monotonic()
                self._lost_seconds, self._lost_at = self._lost_seconds + self._regained_at - self._lost_at, None
                self._status.log("the gateway answers again")
            if trouble and trouble != self._status.trouble:
                self._status.log(f"{trouble}. It keeps trying.")
            self._status.trouble = trouble


class _LedgerPin:
    """Pins a node to the first ledger that it finds, and to every block for which it holds a receipt.

    A gateway whose whole folder was restored from a backup cannot tell that blocks are missing. Its nodes can.
    """

    def __init__(self, folder: Path, client: GatewayClient) -> None:
        self._id_file, self._block_file = folder / "ledger", folder / "last-block"
        self._client = client
        self._lock = threading.Lock()
        with reading(self._block_file) as file:
            self._last_block = int(file.read_bytes()) if file.exists() else 0

    @property
    def ledger_id(self) -> str:
        with reading(self._id_file) as file:
            return file.read_text("utf-8")

    def add_receipt(self, receipt: Receipt) -> None:
        with self._lock:
            if receipt.block > self._last_block:
                write_json(self._block_file, receipt.block, durable=True)
                self._last_block = receipt.block

    def require_same_ledger(self) -> None:
        needed, info = self._last_block, self._client.call("ledgerInfo")
        found = str(info.get("ledger_id"))
        if not self._id_file.exists():
            with replacing(self._id_file) as draft:
                draft.write_text(found, "utf-8")
        if found != self.ledger_id:
            raise BadSetting(
                "gateway", f"it has the ledger {found!r:.80}, and {self._id_file} names {self.ledger_id!r:.80}"
            )
        if not isinstance(last := info.get("last_block"), int) or last < needed:
            raise TransientError(
                f"its ledger ends at block {last!r:.20}, and this node's last record is in block {needed}. "
                "It is still catching up, or was cut or restored from an old backup"
            )


def connect_to_gateway(config: NodeConfig, signer: Signer, roots: TrustRoots, status: Status) -> RetryingGatewayClient:
    """Wait for the gateway, and return a client that is pinned to its ledger."""
    unpinned = Gateway(config.gateway, None, "", roots)
    pin = _LedgerPin(config.own_state, GatewayClient(unpinned, signer, Connections(), timeout=_REPLY_SECONDS))
    try:
        RetryingGatewayClient(unpinned, signer, status, pin).retrying(pin.require_same_ledger)
    except GatewayError as error:
        if isinstance(error.__cause__, OutOfDate):
            raise InputError(f"cannot use the gateway at {config.gateway}: {error.__cause__}.") from None
        raise BadSetting(
            "gateway", f"{config.gateway} is no gateway that the task's owner admitted ({error})"
        ) from None
    return RetryingGatewayClient(Gateway(config.gateway, None, pin.ledger_id, roots), signer, status, pin)


def exchange_of(config: NodeConfig, roots: TrustRoots, fetch_timeout: float) -> Exchange:
    """Return the node's means to serve and fetch model files, through the interceptor if its config names one."""
    return Exchange(roots, True, partial(_dial, config.interceptor), Connections(), fetch_timeout)


def _dial(interceptor: str | None, caller: str, callee: str, address: str, timeout: float) -> socket.socket:
    try:
        sock = open_socket(interceptor or host_and_port(address), timeout)
    except ValueError:  # Another silo wrote it.
        raise ConnectionRefusedError(f"{callee} published an address that is not HOST:PORT") from None
    except OSError as error:
        if isinstance(error, TimeoutError) or error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise ConnectionRefusedError(f"{interceptor or address}: {error.strerror}") from None
    if interceptor:
        sock.sendall(encode(caller, callee))
    return sock
