"""Connects a deployed node to the gateway and to other nodes, which may be down for a while."""

import errno
import socket
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from fedwitness.chaincode.records import Record
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.exchange.routes import Exchange
from fedwitness.interceptor.preamble import encode
from fedwitness.ledger_gateway.client import Gateway, GatewayClient, GatewayError, TransientError
from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.ledger_gateway.ledger import Receipt
from fedwitness.ledger_gateway.transport.addresses import open_socket
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.tls import OutOfDate, identify

from ..errors import BadSetting, InputError
from ..settings.section import host_and_port
from .admission import kept_admission, new_key_file
from .config import ClientConfig, NodeConfig
from .enrolment import Admission, fingerprint
from .key_register import KeyRegister
from .ledger_pin import LedgerPin, note_gateway
from .removed_gateways import RemovedGateways
from .server_finder import ServerFinder
from .status import Status

# Longer than a gateway waits for Fabric.
_REPLY_SECONDS = 60.0
_RETRY_SECONDS = 1.0

Result = TypeVar("Result")


class SubmissionObserver(Protocol):
    """Sees each record before a node signs it, and may hold it back or raise. Then it sees the receipt."""

    def before_submitting(self, fields: dict[str, Any]) -> None: ...

    def add_receipt(self, receipt: Receipt) -> None: ...


class CheckingGatewayClient(GatewayClient):
    """A gateway client that turns away a gateway whose key `is_retired`, also on a connection that is open."""

    def __init__(
        self, gateway: Gateway, signer: Signer, is_retired: Callable[[str], bool], connections: Connections
    ) -> None:
        super().__init__(gateway, signer, connections, timeout=_REPLY_SECONDS)
        self._is_retired = is_retired
        #: The key with which the gateway last answered.
        self.gateway_key = ""

    def _post(self, request: bytes, seconds: float) -> Any:
        if (key := self.gateway_key) and self._is_retired(key):
            self._connections.close()  # The same gateway may be back with a new key.
        reply = super()._post(request, seconds)
        self._require_in_use(self.gateway_key)
        return reply

    def _connect(self) -> socket.socket:
        sock = super()._connect()
        assert isinstance(sock, ssl.SSLSocket)
        try:
            self._require_in_use(key := identify(sock, self.gateway.roots).public_key)
        except BaseException:
            sock.close()
            raise
        self.gateway_key = key
        return sock

    def _require_in_use(self, key: str) -> None:
        if self._is_retired(key):
            raise TransientError(
                f"the owner has retired this gateway's key, {fingerprint(key)}. "
                "Unless it gets a new one, set `gateway` to another and restart"
            )


class RetryingGatewayClient(CheckingGatewayClient):
    """A gateway client that retries for as long as it takes. Its clock stops meanwhile, so no round times out."""

    def __init__(
        self,
        gateway: Gateway,
        signer: Signer,
        is_retired: Callable[[str], bool],
        config: NodeConfig,
        status: Status,
        pin: LedgerPin,
    ) -> None:
        super().__init__(gateway, signer, is_retired, Connections())
        self._config = config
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
            except Refusal as refusal:
                if refusal.reason != "retired-key":
                    raise
                self._require_new_key(refusal)
            time.sleep(_RETRY_SECONDS)

    def _require_new_key(self, refusal: Refusal) -> None:
        """Raise unless the client has asked for a new key, and so restarts when that is admitted."""
        if not (isinstance(config := self._config, ClientConfig) and new_key_file(config).exists()):
            raise InputError(f"{refusal}. Ask for another with `fedwitness silo request client CONFIG --new-key`.")
        self._status.set_trouble("its key", f"{refusal}. It waits for {config.name}.admission in {config.mailbox}")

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


def connect_to_gateway(config: NodeConfig, signer: Signer, roots: TrustRoots, status: Status) -> RetryingGatewayClient:
    """Wait for the gateway, and return a client that is pinned to its ledger."""
    unpinned = Gateway(config.gateway, None, "", roots)
    removed = RemovedGateways(config.own_state / "removed-gateways") if isinstance(config, ClientConfig) else None
    is_retired = (removed or KeyRegister(config.home.private / "owner")).is_retired
    pin = LedgerPin(config.own_state, probe := CheckingGatewayClient(unpinned, signer, is_retired, Connections()))
    try:
        RetryingGatewayClient(unpinned, signer, is_retired, config, status, pin).retrying(pin.require_same_ledger)
    except GatewayError as error:
        if isinstance(error.__cause__, OutOfDate):
            raise InputError(f"cannot use the gateway at {config.gateway}: {error.__cause__}.") from None
        raise BadSetting(
            "gateway", f"{config.gateway} is no gateway that the task's owner admitted ({error})"
        ) from None
    pinned = Gateway(config.gateway, None, pin.ledger_id, roots)
    gateway = RetryingGatewayClient(pinned, signer, is_retired, config, status, pin)
    if removed and isinstance(config, ClientConfig):
        servers = ServerFinder(Admission.read(kept_admission(config)), gateway)
        removed.keep_asking(exchange_of(config, roots, config.fetch_timeout), signer, servers)
    else:
        note_gateway(config.own_state, probe.gateway_key)
    return gateway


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
