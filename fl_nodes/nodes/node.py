"""What the server and a client are both made of."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fedwitness.chaincode.records import ModelRecord
from fedwitness.ledger_gateway.client import GatewayClient

from ..exchange.mirrors import MirrorFallback
from ..exchange.routes import Exchange
from ..exchange.store import ModelStore
from ..weights import UnusableModel, Weights
from .hooks import Hooks, Report
from .task_view import TaskView

_LONGEST_PAUSE = 2.0


@dataclass(frozen=True)
class Node:
    line: GatewayClient
    exchange: Exchange
    address: str
    store: ModelStore
    hooks: Hooks
    report: Report
    #: Whether a holder that does not answer may be restarting, and is tried again while the round lasts.
    retries: bool = False
    #: Asked before a failure is taken as final. For a timeout, it is told when the wait began, and False means
    #: that the nodes' own host was the cause, so the wait starts again.
    confirms_failure: Callable[[float | None], bool] = lambda waiting_since: True
    _addresses: dict[str, str] = field(default_factory=dict)
    _served_instead: dict[tuple[str, str], Path | None] = field(default_factory=dict)

    @property
    def node_id(self) -> str:
        return self.line.signer.node_id

    def open_round(self, round_id: int) -> None:
        if self.store.retention:
            self.store.retention.open(round_id)

    def offer(self, sha256: str, reader: str, signed: Weights, served: Weights | None) -> None:
        """`served` is what a hook made of the `signed` model."""
        if served is signed:
            self._served_instead.pop((sha256, reader), None)
        else:
            self._served_instead[sha256, reader] = self.store.path(self.store.save(served).sha256) if served else None

    def offered(self, sha256: str, reader: str) -> Path | None:
        return self._served_instead.get((sha256, reader), self.store.path(sha256))

    def fetch(self, view: TaskView, model: ModelRecord, into: Path, has_time: Callable[[], bool]) -> None:
        """Raises `UnusableModel`. The holder checks the right to each file itself."""
        for tries in itertools.count():
            started = time.monotonic()
            try:
                return self._fetch_once(view, model, into, is_retry=tries > 0)
            except UnusableModel as error:
                may_retry = self.retries and error.reason in ("unreachable", "fetch-timeout") and has_time()
                if not may_retry and self.confirms_failure(started if error.reason == "fetch-timeout" else None):
                    raise
                if not tries:
                    self.report("retry", node_id=model.node_id, round_id=model.round_id, detail=str(error))
                time.sleep(min(0.1 * (tries + 1), _LONGEST_PAUSE))
        return None

    def _fetch_once(self, view: TaskView, model: ModelRecord, into: Path, is_retry: bool) -> None:
        """Ask the ledger where the model's holder is, unless that is known, then get it from there."""
        holder = model.node_id
        known = self._addresses.pop(holder, None)  # After a failure, it is asked for again.
        self.report("dataGet", node_id=self.node_id, is_cached=known is not None, is_retry=is_retry, **describe(model))
        started, phase = time.monotonic(), "download" if model.role == "global" else "upload"
        address = known or view.address(self.line, holder, model.round_id)
        try:
            self.exchange.fetch(self.line.signer, model, view.roster.pinned_keys[holder], address, into)
            self._addresses[holder] = address
        except UnusableModel:
            if model.role == "global" or not (
                mirror := MirrorFallback(self.line, self.exchange, view).fetch(model, address, into)
            ):
                raise
            self.report("rerouted", node_id=holder, round_id=model.round_id, mirror=mirror)
        spent = {f"seconds_{phase}": time.monotonic() - started, f"bytes_{phase}": model.size}
        self.report("phase", round_id=model.round_id, **spent)


def describe(model: ModelRecord) -> dict[str, object]:
    """The details of a model that a report carries."""
    shown = {"round_id", "role", "sha256", "size", "training_accuracy", "test_accuracy"}
    return {"holder": model.node_id, **model.model_dump(include=shown)}
