"""A ledger's transactions, verified and replayed through the contract."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from fedwitness.chaincode import contract
from fedwitness.chaincode.envelope import Transaction
from fedwitness.chaincode.records import ModelRecord
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock
from fedwitness.ledger_gateway.world_state import Draft, KeyValues

from ..errors import DamagedLedger, InputError, suggestion
from ..run_folder import PathLike, RunFolder
from ..stored_ledger import task_in_scope, verified_blocks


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


def replay(blocks: Iterable[VerifiedBlock], task_id: str | None) -> Iterator[Entry]:
    """The entries of one task, or of all. Other tasks are replayed too, as one may be its parent."""
    with closing(KeyValues()) as state:
        for block in blocks:
            entries = [_apply(state, block.number, transaction) for transaction in block.transactions]
            for rejected in block.rejected:
                is_repeat = contract.has_applied(Draft(state), rejected.transaction)
                entries.append(Entry(block.number, rejected.transaction, invalid=rejected.code, is_repeat=is_repeat))
            yield from (entry for entry in entries if task_id in (None, entry.transaction.record.task_id))


def _apply(state: KeyValues, block: int, transaction: Transaction) -> Entry:
    draft = Draft(state)
    try:
        if not contract.apply(draft, transaction):
            return Entry(block, transaction, Refusal("duplicate", "an earlier block holds it already"), is_repeat=True)
    except Refusal as refusal:
        return Entry(block, transaction, refusal)
    state.update(draft.writes)
    return Entry(block, transaction)


def ledger(run: PathLike, round: int | None = None, node: str | None = None) -> list[dict[str, Any]]:
    """A run's model records in ledger order, each with its `block` and `tx_id`."""
    folder = RunFolder.existing(run)
    found, nodes = [], set()
    try:
        for entry in replay(verified_blocks(folder), task_in_scope(folder)):
            if entry.invalid:
                continue
            if entry.refusal:
                raise BrokenChain("refused-transaction", entry.block, str(entry.refusal))
            record = entry.transaction.record
            nodes.add(record.node_id)
            if isinstance(record, ModelRecord) and round in (None, record.round_id) and node in (None, record.node_id):
                found.append(record.model_dump() | {"block": entry.block, "tx_id": entry.transaction.tx_id})
    except BrokenChain as damage:
        where = "" if damage.block is None else f" at block {damage.block}"
        raise DamagedLedger(f"the ledger in {folder.path} is damaged{where}: {damage}. Audit it.") from None
    if node is not None and node not in nodes:
        raise InputError(
            f"no node {node!r} has signed anything in {folder.path}. {suggestion(node, sorted(nodes)[:50])}"
        )
    return found
