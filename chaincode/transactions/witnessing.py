"""`witnessCall` and `witnessReport`: the server says that a client's file did not arrive, and others try to get it.

The contract ties each record to a file that its holder signed, and bounds their number. Whether the right witnesses
were called is for the audit to say, since no transaction may read all members.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..fields import MAX_GROUPS, MAX_WITNESSES, Digest, FileRef, Name, RoundId, Strict, in_node_order, optional
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import Record, RecordType, Transaction
from .round_record import require_open

WitnessOutcome = Literal["served", "refused", "unreached", "abstained"]


class VectorPlace(Strict):
    """The step of secure aggregation in which a client named its masked vector."""

    group: Annotated[int, Field(ge=0, lt=MAX_GROUPS)]
    step: Annotated[int, Field(ge=1, le=1000)]


class WitnessCall(Record):
    """The server's request that `witnesses` ask `holder` for `file`."""

    round_id: RoundId
    holder: Name
    file: FileRef
    #: Whether the holder itself, known by its key, answered the server with a refusal or with another file.
    refused: bool
    witnesses: Annotated[list[Name], Field(min_length=1, max_length=MAX_WITNESSES)]
    vector: VectorPlace | None = optional()


class WitnessReport(Record):
    """What a witness found when it asked `holder` for the file of a call."""

    round_id: RoundId
    holder: Name
    call_tx_id: Digest
    outcome: WitnessOutcome


class WitnessCallType(RecordType[WitnessCall]):
    """Reads the holder's record and the witnesses' membership. Writes `call`."""

    method = "witnessCall"
    schema = WitnessCall

    def keys_read(self, record: WitnessCall) -> list[Parts]:
        round_id = record.round_id
        keys: list[Parts] = [("round", round_id), ("round", round_id + 1), _call_key(record), _offer_key(record)]
        return keys + [("member", witness) for witness in record.witnesses]

    def apply(self, task: TaskState, record: WitnessCall, transaction: Transaction) -> None:
        task.require_owner(record.node_id)
        if len(record.witnesses) > (most := task.rules.get("witnesses", 0)):
            raise Refusal("malformed", f"the task has {most} witnesses for a file")
        if record.witnesses != in_node_order(set(record.witnesses) - {record.holder, record.node_id}):
            raise Refusal("malformed", "witnesses must list other clients than the holder, once and in node order")
        require_open(task, record.round_id)
        if task.get(*_call_key(record)) is not None:
            raise Refusal("conflict", f"round {record.round_id} has another call about {record.holder}")
        if record.holder == record.node_id or record.file.model_dump() not in _files(task.get(*_offer_key(record))):
            raise Refusal("no-model", f"{record.holder} is no client that signed this file in round {record.round_id}")
        for witness in record.witnesses:
            if task.get("member", witness) is None:
                raise Refusal("not-a-member", f"{witness} is not a client of this task")
        task.put(*_call_key(record), value={"tx_id": transaction.tx_id, "envelope": transaction.envelope})


class WitnessReportType(RecordType[WitnessReport]):
    """Reads the call, and no other witness's keys. Writes the signer's `report`."""

    method = "witnessReport"
    schema = WitnessReport

    def keys_read(self, record: WitnessReport) -> list[Parts]:
        return [("round", record.round_id), ("round", record.round_id + 1), _call_key(record), _report_key(record)]

    def apply(self, task: TaskState, record: WitnessReport, transaction: Transaction) -> None:
        call = task.get(*_call_key(record))
        if call is None or call["tx_id"] != record.call_tx_id:
            raise Refusal("wrong-base", "it answers a call that is not on the ledger")
        if record.node_id not in call["envelope"]["fields"]["witnesses"]:
            raise Refusal("not-in-cohort", f"{record.node_id} was not called as a witness")
        if task.get(*_report_key(record)) is not None:
            raise Refusal("conflict", f"{record.node_id} has another report on this call")
        require_open(task, record.round_id)  # Later, an honest holder may have deleted the file.
        task.put(*_report_key(record), value={"tx_id": transaction.tx_id, "envelope": transaction.envelope})


def _call_key(record: WitnessCall | WitnessReport) -> Parts:
    return "call", record.round_id, record.holder


def _report_key(record: WitnessReport) -> Parts:
    return "report", record.round_id, record.holder, record.node_id


def _offer_key(call: WitnessCall) -> Parts:
    if call.vector:
        return "phase", call.round_id, call.vector.group, call.vector.step, call.holder
    return "record", call.round_id, call.holder


def _files(stored: dict[str, Any] | None) -> list[Any]:
    """Return the files that a client's stored record names."""
    fields = stored["envelope"]["fields"] if stored else {}
    return [{"sha256": fields.get("sha256"), "size": fields.get("size")}, fields.get("payload")]
