"""A ledger's transactions, verified and replayed through the contract."""

from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from fedwitness.chaincode import contract, records
from fedwitness.chaincode.envelope import Transaction
from fedwitness.chaincode.records import (
    Decline,
    MaskKey,
    ModelRecord,
    Phase,
    Request,
    ScoreReply,
    ScoreRequest,
    Task,
    WitnessCall,
    WitnessReport,
)
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.history import Signed
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock
from fedwitness.ledger_gateway.world_state import Draft, KeyValues

from ..errors import DamagedLedger, InputError, suggestion
from .folder import PathLike, RunFolder
from .stored_ledger import tasks_in_scope, verified_blocks

_OtherRecord = MaskKey | Decline | Phase | WitnessCall | WitnessReport | ScoreRequest | ScoreReply


@dataclass(frozen=True)
class Entry:
    """A transaction in a block.

    With a `refusal`, the contract would not have let it in. `invalid` is Fabric's reason to void it.
    """

    block: int
    transaction: Transaction
    refusal: Refusal | None = None
    invalid: str | None = None
    is_repeat: bool = False

    @property
    def signed(self) -> Signed[Any]:
        """The record, as the history of rounds takes it."""
        return Signed(self.transaction.record, self.block, self.transaction.tx_id)


def replay(blocks: Iterable[VerifiedBlock], scope: Container[str] | None) -> Iterator[Entry]:
    """Yield the entries of the tasks in `scope`, or of all. Other tasks are replayed too, as one may be a parent."""
    with closing(KeyValues()) as state:
        yield from replay_on(state, blocks, scope)


def replay_on(state: KeyValues, blocks: Iterable[VerifiedBlock], scope: Container[str] | None) -> Iterator[Entry]:
    """Like `replay`, on a world state that may already hold earlier blocks."""
    for block in blocks:
        entries = [_apply(state, block.number, transaction) for transaction in block.transactions]
        for rejected in block.rejected:
            is_repeat = contract.has_applied(Draft(state), rejected.transaction)
            entries.append(Entry(block.number, rejected.transaction, invalid=rejected.code, is_repeat=is_repeat))
        yield from (entry for entry in entries if scope is None or entry.transaction.record.task_id in scope)


def sound(entries: Iterable[Entry], folder: RunFolder) -> Iterator[Entry]:
    """Yield the entries that count, but no survey's. Raise `DamagedLedger` at any damage or refused transaction."""
    try:
        for entry in entries:
            if entry.refusal:
                raise BrokenChain("refused-transaction", entry.block, str(entry.refusal))
            if not (entry.invalid or isinstance(entry.transaction.record, records.SurveyRecord)):
                yield entry
    except BrokenChain as damage:
        where = "" if damage.block is None else f" at block {damage.block}"
        raise DamagedLedger(f"the ledger in {folder.path} is damaged{where}: {damage}. Audit it.") from None


def _apply(state: KeyValues, block: int, transaction: Transaction) -> Entry:
    draft = Draft(state)
    try:
        if not contract.apply(draft, transaction):
            return Entry(block, transaction, Refusal("duplicate", "an earlier block holds it already"), is_repeat=True)
    except Refusal as refusal:
        return Entry(block, transaction, refusal)
    state.update(draft.writes)
    return Entry(block, transaction)


def read_task(run: PathLike, task_id: str | None = None) -> Task | None:
    """Return a run's task of that id, or its first. It reads the ledger no further."""
    folder = RunFolder.existing(run)
    with closing(verified_blocks(folder)) as blocks:
        found = (entry.transaction.record for entry in sound(replay(blocks, tasks_in_scope(folder)), folder))
        return next((task for task in found if isinstance(task, Task) and task_id in (None, task.task_id)), None)


def ledger(
    run: PathLike, round: int | None = None, node: str | None = None, *, phases: bool = False
) -> list[dict[str, Any]]:
    """Return a run's model records in ledger order, each with its `block` and `tx_id`.

    Under secure aggregation only the server has such records. `phases` adds the rounds' other records, with the `role`
    `key`, `decline`, `request`, `reply`, `call`, `report`, `scoring` or `score`.
    """
    folder = RunFolder.existing(run)
    found, nodes = [], set()
    for entry in sound(replay(verified_blocks(folder), tasks_in_scope(folder)), folder):
        record = entry.transaction.record
        nodes.add(record.node_id)
        if not isinstance(record, ModelRecord | _OtherRecord):
            continue
        role = record.role if isinstance(record, ModelRecord) else phases and _role_in_phases(record)
        if role and round in (None, record.round_id) and node in (None, record.node_id):
            found.append(record.model_dump() | {"role": role, "block": entry.block, "tx_id": entry.transaction.tx_id})
    if node is not None and node not in nodes:
        raise InputError(
            f"no node {node!r} has signed anything in {folder.path}. {suggestion(node, sorted(nodes)[:50])}"
        )
    return found


def _role_in_phases(record: _OtherRecord) -> str:
    if isinstance(record, ScoreRequest | ScoreReply):
        return "scoring" if isinstance(record, ScoreRequest) else "score"
    if isinstance(record, WitnessCall | WitnessReport):
        return "call" if isinstance(record, WitnessCall) else "report"
    if isinstance(record, Phase):
        return "request" if isinstance(record, Request) else "reply"
    return "key" if isinstance(record, MaskKey) else "decline"
