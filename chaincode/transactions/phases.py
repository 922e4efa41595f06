"""`roundPhase`: the rules for the requests and the replies of secure aggregation.

They keep the steps in order, and bind each record to those that its signer read, so that nobody can swap one later.
Whether a step was right is for the clients and the audit to say, since neither trusts the ledger's operator.
"""

from collections.abc import Collection
from typing import Any, TypeVar

from ..fields import in_node_order
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import RecordType, Transaction
from .phase_records import REPLIES, REQUESTS, Phase, Reply, Request, Result, RosterRequest, UnmaskRequest
from .round_record import inputs_digest, require_open

P = TypeVar("P", bound=Phase)

_PHASES = [schema.model_fields["phase"].default for schema in (*REQUESTS, *REPLIES)]


class _PhaseType(RecordType[P]):
    method = "roundPhase"

    def __init__(self, schema: type[P]) -> None:
        self.schema = schema

    def matches(self, fields: dict[str, Any]) -> bool:
        """The first type matches an unknown phase too, which its schema then refuses by name."""
        phase = fields.get("phase", "roster")
        return bool(self.schema.model_fields["phase"].default == (phase if phase in _PHASES else "roster"))

    def keys_read(self, record: P) -> list[Parts]:
        return [("round", record.round_id), ("round", record.round_id + 1), _key(record, record.node_id)]

    def apply(self, task: TaskState, record: P, transaction: Transaction) -> None:
        if "phase" not in transaction.envelope["fields"] or record.group >= task.require_secure()["groups"]:
            raise Refusal("malformed", "it names no phase, or no group of the task")
        require_open(task, record.round_id)
        if task.get(*_key(record, record.node_id)) is not None:
            raise Refusal("conflict", f"{record.node_id} has another record in step {record.step}")
        self._check(task, record, transaction)
        task.put(*_key(record, record.node_id), value={"tx_id": transaction.tx_id, "envelope": transaction.envelope})

    def _check(self, task: TaskState, record: P, transaction: Transaction) -> None:
        raise NotImplementedError


class ReplyType(_PhaseType[Reply]):
    """Reads the request, and no other client's keys. Writes the signer's `phase`."""

    def _check(self, task: TaskState, record: Reply, transaction: Transaction) -> None:
        stored = task.get(*_key(record, task.rules["owner"]))
        if stored is None or stored["tx_id"] != record.request_tx_id:
            raise Refusal("wrong-base", f"it answers another request than that of step {record.step}")
        request = stored["envelope"]["fields"]
        if record.node_id not in request["clients"] or request["phase"] not in record.answers:
            raise Refusal("not-in-cohort", f"step {record.step} asks no {record.phase} of {record.node_id}")


class RequestType(_PhaseType[Request]):
    """Reads the step before and the replies that the server read. Writes the server's `phase`, and `result`."""

    def _check(self, task: TaskState, record: Request, transaction: Transaction) -> None:
        task.require_owner(record.node_id)
        if record.clients != in_node_order(set(record.clients)):
            raise Refusal("malformed", "clients must list each node once, in node order")
        stored = task.get(*_key(record, record.node_id, back=1)) if record.step > 1 else None
        if (record.step > 1 and stored is None) or record.previous_tx_id != (stored and stored["tx_id"]):
            raise Refusal("wrong-base", f"it follows another request than that of step {record.step - 1}")
        last = stored["envelope"]["fields"] if stored else {"phase": None, "clients": record.clients}
        if last["phase"] not in record.follows:
            raise Refusal("malformed", f"{record.phase} cannot follow {last['phase'] or 'the keys'}")
        _require_accounted_for(task, record, last)
        if isinstance(record, RosterRequest):
            if record.step > 2 * task.require_secure()["max_attempts"]:
                raise Refusal("stop-rule", "the task allows no further attempt")
            if record.keys_sha256 != _digest_of_keys(task, record):
                raise Refusal("unaccounted", "the server read other keys than those on the ledger")
        if isinstance(record, Result):
            may_be_open = last["phase"] in ("unmask", "recover")
            if record.seeds and not (may_be_open and record.seeds.keys() == set(record.clients)):
                raise Refusal("malformed", "a result has a seed for each client of an unmasked sum, or none")
            task.put("result", record.round_id, record.group, value=transaction.tx_id)


PHASE_TYPES: tuple[RecordType[Any], ...] = (*map(RequestType, REQUESTS), *map(ReplyType, REPLIES))


def _key(record: Phase, node_id: str, back: int = 0) -> Parts:
    return "phase", record.round_id, record.group, record.step - back, node_id


def _require_accounted_for(task: TaskState, record: Request, last: dict[str, Any]) -> None:
    is_settled = isinstance(record, UnmaskRequest) or last["phase"] in ("unmask", "recover")
    if in_node_order([*record.clients, *record.excluded]) != last["clients"] or (is_settled and record.excluded):
        raise Refusal("unaccounted", "each client of the last step must stay or be excluded, and none once confirmed")
    silent = set(record.silent)
    if not silent.issubset(last["clients"] if last["phase"] else ()):
        raise Refusal("unaccounted", "only a client of the last step can be silent")
    if last["phase"]:
        read = {client: _key(record, client, back=1) for client in last["clients"] if client not in silent}
        digest = _digest_of_stored(task, read.items(), "roundPhase")
    else:
        digest = _digest_of_keys(task, record)
    if record.inputs_sha256 != digest:
        raise Refusal("unaccounted", "the server read other replies than those on the ledger")


def _digest_of_keys(task: TaskState, record: Request) -> str:
    return _digest_of_stored(task, [(c, ("record", record.round_id, c)) for c in record.clients], "maskKey")


def _digest_of_stored(task: TaskState, keys: Collection[tuple[str, Parts]], method: str) -> str:
    task.prefetch(*(key for _, key in keys))
    tx_ids = {}
    for client, key in keys:
        if (stored := task.get(*key)) is None or stored["envelope"]["method"] != method:
            raise Refusal("unaccounted", f"the ledger lacks the {method} of {client} that the server says it read")
        tx_ids[client] = stored["tx_id"]
    return inputs_digest(tx_ids)
