"""How a deployed node reaches the others, who may be away for a while."""

import errno
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fedwitness.fl_nodes.exchange import Exchange
from fedwitness.interceptor.preamble import encode
from fedwitness.ledger_gateway.client import Gateway, GatewayClient, GatewayError, Unsettled
from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.ledger_gateway.transport.calling import Connections, open_socket

from ..errors import BadSetting
from ..run_folder import replacing
from ..settings.section import host_and_port
from .config import NodeConfig
from .status import Status

# Longer than a gateway waits for Fabric.
_REPLY_SECONDS = 60.0
_PAUSE_SECONDS = 1.0

Result = TypeVar("Result")


class PersistentLine(GatewayClient):
    """It tries again for as long as it takes. Its clock stands still meanwhile, so no round times out for that."""

    def __init__(self, gateway: Gateway, signer: Signer, status: Status, on_return: Callable[[], None]) -> None:
        super().__init__(gateway, signer, Connections(), patience=_REPLY_SECONDS)
        self._status = status
        self._on_return = on_return
        self._lock = threading.Lock()
        self._cut_off_at: float | None = None
        self._lost_seconds = self._heard_at = 0.0

    def clock(self) -> float:
        with self._lock:
            return (self._cut_off_at or time.monotonic()) - self._lost_seconds

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        return self.persist(partial(super().call, method, **params))

    def persist(self, job: Callable[[], Result]) -> Result:
        while True:
            asked = time.monotonic()
            try:
                if self._cut_off_at:
                    self._on_return()
                    self._note(None, asked)
                return job()
            except Unsettled as error:
                self._note(f"{self.gateway.address}: {error}", asked)
            time.sleep(_PAUSE_SECONDS)

    def _note(self, trouble: str | None, asked: float) -> None:
        with self._lock:
            if trouble and not self._cut_off_at:
                self._cut_off_at = max(asked, self._heard_at)
                self._status.log(f"{trouble}. It keeps trying.")
            elif self._cut_off_at and not trouble:
                self._heard_at = time.monotonic()
                self._lost_seconds, self._cut_off_at = self._lost_seconds + self._heard_at - self._cut_off_at, None
                self._status.log("the gateway answers again")
            self._status.trouble = trouble


def line_to_gateway(config: NodeConfig, signer: Signer, roots: TrustRoots, status: Status) -> PersistentLine:
    """The first ledger that a node finds is its ledger for good."""
    unpinned, pin = Gateway(config.gateway, None, "", roots), config.own_state / "ledger"
    once = GatewayClient(unpinned, signer, Connections(), patience=_REPLY_SECONDS)

    def require_same_ledger() -> None:
        found = str(once.call("ledgerInfo").get("ledger_id"))
        if not pin.exists():
            with replacing(pin) as draft:
                draft.write_text(found, "utf-8")
        if found != (known := pin.read_text("utf-8")):
            raise BadSetting("gateway", f"it has the ledger {found!r:.80}, and this node is on {known}")

    try:
        PersistentLine(unpinned, signer, status, require_same_ledger).persist(require_same_ledger)
    except GatewayError as error:
        raise BadSetting(
            "gateway", f"{config.gateway} is no gateway that the task's owner admitted ({error})"
        ) from None
    gateway = Gateway(config.gateway, None, pin.read_text("utf-8"), roots)
    return PersistentLine(gateway, signer, status, require_same_ledger)


def exchange_of(config: NodeConfig, roots: TrustRoots, fetch_timeout: float) -> Exchange:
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
