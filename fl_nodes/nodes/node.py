"""What the server and a client are both made of: a way to the ledger, a way to other nodes, and a store."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fedwitness.chaincode.records import FileRef, Masked, ModelRecord
from fedwitness.ledger_gateway.client import GatewayClient

from ..events import CostMeasured, Emit, FetchRerouted, FetchRetrying, FetchStarted, model_fields
from ..exchange.receiving import Receive
from ..exchange.routes import Exchange, Remote
from ..exchange.store import ModelStore
from ..weights import UnusableModel
from .runtime import Runtime
from .task_view import TaskView

_LONGEST_PAUSE = 2.0

Process = TypeVar("Process", bound=Runtime, covariant=True)
# (the record, its file, the holder's address, what takes it in) -> who brought the file instead, if anyone did
Fallback = Callable[[ModelRecord | Masked, FileRef, str, Receive], str | None]


@dataclass(frozen=True)
class Node(Generic[Process]):
    """A node's connections. Its builder chooses them, so a test can give it ones that open no socket."""

    gateway: GatewayClient
    exchange: Exchange
    address: str
    store: ModelStore
    emit: Emit
    runtime: Process
    #: Where it may call another client as a witness, if anywhere. No other member has a say in that.
    peer_address: Callable[[str], str | None] = field(default=lambda client: None, kw_only=True)
    _addresses: dict[str, str] = field(default_factory=dict)

    @property
    def node_id(self) -> str:
        return self.gateway.signer.node_id

    def open_round(self, round_id: int) -> None:
        """Count what is stored from now on as this round's, and delete what the task no longer keeps."""
        self.store.open_round(round_id)

    def fetch(
        self,
        view: TaskView,
        record: ModelRecord | Masked,
        file: FileRef,
        receive: Receive,
        has_time: Callable[[], bool],
        fallback: Fallback | None = None,
    ) -> None:
        """Hand a file of the record's signer to `receive`, or raise `UnusableModel`."""
        for tries in itertools.count():
            started = time.monotonic()
            try:
                return self._fetch_once(view, record, file, receive, fallback, is_retry=tries > 0)
            except UnusableModel as error:
                if not self.runtime.should_retry(error.reason, started, has_time()):
                    raise
                if not tries:
                    self.emit(FetchRetrying(node_id=record.node_id, round_id=record.round_id, detail=str(error)))
                time.sleep(min(0.1 * (tries + 1), _LONGEST_PAUSE))
        return None

    def _fetch_once(
        self,
        view: TaskView,
        record: ModelRecord | Masked,
        file: FileRef,
        receive: Receive,
        fallback: Fallback | None,
        is_retry: bool,
    ) -> None:
        holder, round_id = record.node_id, record.round_id
        known = self._addresses.pop(holder, None)  # After a failure, the ledger is asked for it again.
        about: dict[str, Any] = model_fields(record) | {"sha256": file.sha256, "size": file.size}
        self.emit(FetchStarted(node_id=self.node_id, is_cached=known is not None, is_retry=is_retry, **about))
        started, address = time.monotonic(), known or view.address(self.gateway, holder, round_id)
        try:
            remote = Remote(holder, view.roster.pinned_keys[holder], address)
            receive(self.exchange.download_file(self.gateway.signer, remote, file))
            self._addresses[holder] = address
        except UnusableModel:
            if not (mirror := fallback and fallback(record, file, address, receive)):
                raise
            self.emit(FetchRerouted(node_id=holder, round_id=round_id, mirror=mirror))
        seconds = time.monotonic() - started
        if about["role"] == "global":
            self.emit(CostMeasured(round_id=round_id, seconds_download=seconds, bytes_download=file.size))
        else:
            masked = file.sha256 if isinstance(record, Masked) else None
            self.emit(
                CostMeasured(round_id=round_id, seconds_upload=seconds, bytes_upload=file.size, masked_sha256=masked)
            )
