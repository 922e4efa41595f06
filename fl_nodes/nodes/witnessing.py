"""Has other clients try a transfer that failed, and sign what they found: the server's side, and a witness's."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import witnesses_of
from fedwitness.ledger_gateway.client import GatewayUnreachable

from ..defenses import sealing
from ..events import GatewayLost, WitnessesCalled, WitnessReported
from ..exchange.routes import MIN_BYTES_PER_SECOND, Remote
from ..exchange.transfers import Transfers
from ..history import Signed
from ..round_rules import largest_file
from ..weights import UnusableModel
from .node import Node
from .runtime import Runtime, ServerRuntime
from .task_view import TaskView

# For a witness to read the call and to have its report committed.
_LEDGER_SECONDS = 10.0
# A witness's own gateway may lag behind the one that showed its process the call.
_LAG_PAUSES = (0.1, 0.5, 2.0)


@dataclass(frozen=True)
class Loss:
    """A file of a client's `record` that did not reach the server."""

    record: records.LocalModel | records.Masked
    file: records.FileRef
    #: As in `WitnessCall`, or None if this process saw no transfer fail.
    refused: bool | None = None

    @classmethod
    def of(cls, record: records.LocalModel | records.Masked) -> "Loss":
        """Return the loss of a record's first file, of whose transfer nothing more is known."""
        return cls(record, records.FileRef(sha256=record.sha256, size=record.size))


@dataclass(frozen=True)
class WitnessCaller:
    """The server's side. It needs nothing from the reports, and only keeps the round open for them."""

    node: Node[ServerRuntime]
    view: TaskView
    round_timeout: float

    def call(self, losses: Sequence[Loss], members: Sequence[str], absent: Collection[str]) -> None:
        """Publish a call for each loss of the open round, and wait for the witnesses that are not `absent`."""
        task = self.view.task
        drawn = ((loss, witnesses_of(task, members, loss.record.round_id, loss.record.node_id)) for loss in losses)
        if not (calls := [self._call_for(loss, witnesses) for loss, witnesses in drawn if witnesses]):
            return
        with closing(Transfers(self.node.exchange.most_open)) as transfers:
            published = list(filter(None, transfers.as_done(partial(self._publish, call) for call in calls)))
        if published:
            self._await_reports(published, absent)

    def _call_for(self, loss: Loss, witnesses: list[str]) -> records.WitnessCall:
        record = loss.record
        is_vector = isinstance(record, records.Masked)
        return records.WitnessCall(
            task_id=self.view.task_id,
            node_id=self.node.node_id,
            round_id=record.round_id,
            holder=record.node_id,
            file=loss.file,
            refused=bool(loss.refused),
            witnesses=witnesses,
            vector=records.VectorPlace(**record.model_dump(include={"group", "step"})) if is_vector else None,
        )

    def _publish(self, call: records.WitnessCall) -> Signed[records.WitnessCall] | None:
        self.node.emit(WitnessesCalled(node_id=call.holder, round_id=call.round_id, witnesses=call.witnesses))
        try:
            receipt = self.node.gateway.submit("witnessCall", call)
        except Refusal as refusal:
            if refusal.reason != "conflict":  # With the call that it made before it was restarted.
                raise
            return None
        return Signed(call, receipt.block, receipt.tx_id)

    def _await_reports(self, calls: Sequence[Signed[records.WitnessCall]], absent: Collection[str]) -> None:
        """Wait while reports keep coming. Once each call has most of its own, the rest get one `fetch_timeout`."""
        gateway, runtime, fetch_timeout = self.node.gateway, self.node.runtime, self.node.exchange.fetch_timeout
        slowest = max(call.record.file.size for call in calls) / MIN_BYTES_PER_SECOND + _LEDGER_SECONDS
        awaited = {(call.tx_id, one) for call in calls for one in call.record.witnesses if one not in absent}
        lacking = Counter({call.tx_id: len(call.record.witnesses) // 2 + 1 for call in calls})
        block, last_heard = min(call.block for call in calls), gateway.clock()
        while any(runtime.is_worth_awaiting(witness) for _, witness in awaited):
            patience = fetch_timeout + (min(slowest, self.round_timeout) if +lacking else 0)
            if (left := last_heard + patience - gateway.clock()) <= 0:
                return
            reports, block = self.view.reports(gateway, block, min(left, runtime.recheck_seconds))
            for report in reports:
                if (answer := (report.call_tx_id, report.node_id)) in awaited:
                    awaited.remove(answer)
                    lacking[report.call_tx_id] -= 1
                    last_heard = gateway.clock()


def try_transfer(node: Node[Runtime], view: TaskView, call: records.WitnessCall) -> records.WitnessOutcome:
    """On a witness: ask the holder for the file, encrypted to the server. It counts the bytes and keeps none."""
    address, public_key = node.peer_address(call.holder), view.roster.pinned_keys.get(call.holder)
    if address is None or public_key is None or call.file.size > largest_file(view.task):
        return "abstained"
    holder, size = Remote(call.holder, public_key, address), call.file.size + sealing.OVERHEAD
    try:
        for _ in node.exchange.download(node.gateway.signer, holder, sealing.path_of(call.file.sha256), size):
            pass
    except UnusableModel as error:
        return "refused" if node.exchange.is_refusal(error) else "unreached"
    return "served"


def report(
    node: Node[Runtime],
    signed: Signed[records.WitnessCall],
    examine: Callable[[records.WitnessCall], records.WitnessOutcome],
) -> None:
    """On a witness: sign what `examine` finds."""
    call, node_id = signed.record, node.node_id
    outcome = examine(call)
    node.emit(WitnessReported(node_id=node_id, round_id=call.round_id, holder=call.holder, outcome=outcome))
    record = records.WitnessReport(
        task_id=call.task_id,
        node_id=node_id,
        round_id=call.round_id,
        holder=call.holder,
        call_tx_id=signed.tx_id,
        outcome=outcome,
    )
    for pause in (*_LAG_PAUSES, 0):
        try:
            node.gateway.submit("witnessReport", record)
            return
        except GatewayUnreachable as error:
            node.emit(GatewayLost(node_id=node_id, round_id=call.round_id, detail=str(error)))
            return
        except Refusal as refusal:
            # A conflict is with the report that it gave before it was restarted.
            if refusal.reason in ("closed-round", "conflict"):
                return
            if refusal.reason != "wrong-base":
                raise
        time.sleep(pause)
