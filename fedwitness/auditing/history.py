"""A ledger's transactions, verified and replayed through the contract."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from fedwitness.chaincode import contract
from fedwitness.chaincode.envelope import Transaction
from fedwitness.chaincode.records import ModelRecord
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.embedded.storage import verified_blocks
from fedwitness.ledger_gateway.ledger import BrokenChain, CannotOpenLedger, VerifiedBlock
from fedwitness.ledger_gateway.world_state import Draft, KeyValues

from ..errors import DamagedLedger, InputError, suggestion
from ..run_folder import PathLike, RunFolder


@dataclass(frozen=True)
class Entry:
    """A transaction in a block. With a `refusal`, the contract would not have let it in."""

    block: int
    transaction: Transaction
    refusal: Refusal | None = None


def blocks_of(folder: RunFolder) -> Iterator[VerifiedBlock]:
    try:
        yield from verified_blocks(folder.ledger)
    except CannotOpenLedger as error:
        raise InputError(str(error)) from None


def replay(blocks: Iterable[VerifiedBlock]) -> Iterator[Entry]:
    with closing(KeyValues()) as state:
        for block in blocks:
            for transaction in block.transactions:
                draft = Draft(state)
                try:
                    if not contract.apply(draft, transaction):
                        raise Refusal("duplicate", "an earlier block holds it already")
                except Refusal as refusal:
                    yield Entry(block.number, transaction, refusal)
                else:
                    state.update(draft.writes)
                    yield Entry(block.number, transaction)


def ledger(run: PathLike, round: int | None = None, node: str | None = None) -> list[dict[str, Any]]:
    """A run's model records in ledger order, each with its `block` and `tx_id`."""
    folder = RunFolder.existing(run)
    found, nodes = [], set()
    try:
        for entry in replay(blocks_of(folder)):
            if entry.refusal:
                raise BrokenChain("refused-transaction", entry.block, str(entry.refusal))
            record = entry.transaction.record
            nodes.add(record.node_id)
            if (
                isinstance(record, ModelRecord)
                and round in (None, record.round_id)
                and node in (None, record.node_id)
            ):
                found.append(record.model_dump() | {"block": entry.block, "tx_id": entry.transaction.tx_id})
    except BrokenChain as damage:
        where = "" if damage.block is None else f" at block {damage.block}"
        raise DamagedLedger(f"the ledger in {folder.path} is damaged{where}: {damage}. Audit it.") from None
    if node is not None and node not in nodes:
        raise InputError(
            f"no node {node!r} has signed anything in {folder.path}. {suggestion(node, sorted(nodes)[:50])}"
        )
    return found
