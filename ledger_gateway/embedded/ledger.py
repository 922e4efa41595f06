"""Runs the contract and appends a block for each transaction that it accepts."""

import json
import sqlite3
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedwitness.chaincode import contract, queries
from fedwitness.chaincode.envelope import Envelope, Identity, open_envelope

from ..block_waiters import BlockWaiters
from ..identity import Signer, TrustRoots
from ..ledger import PAGE_BYTES, CannotOpenLedger, LedgerUnavailable, OutcomeUnknown, Receipt
from ..world_state import Draft, KeyValues
from .blocks import ChainVerifier, genesis_block, seal_block
from .storage import BlockFile, verified_blocks

# The newest blocks, as long as each is small enough for all to fit in one page.
_KEPT_IN_MEMORY = 32


def create_ledger(folder: Path, writer: Signer, roots: TrustRoots) -> str:
    """Write block 0, and return the ledger's id."""
    genesis = genesis_block(writer, roots)
    BlockFile.create(folder, genesis)
    return genesis.hash


class EmbeddedLedger:
    """The `Ledger` interface on a local SQLite file.

    Opening it verifies the blocks and rebuilds the state from them. Addresses are kept in `private_file`.
    """

    is_remote = False

    def __init__(self, folder: Path, private_file: Path, writer: Signer) -> None:
        self._writer = writer
        self._state = KeyValues()
        self._block_of_tx = KeyValues()
        chain = ChainVerifier()
        for block in verified_blocks(folder, chain):
            for transaction in block.transactions:
                draft = Draft(self._state)
                contract.apply(draft, transaction)
                self._commit_state(draft, Receipt(transaction.tx_id, block.number))
        if chain.writer.public_key != writer.identity.public_key:
            raise CannotOpenLedger(f"the ledger in {folder} is written with another key")
        self.ledger_id = chain.ledger_id
        self.last_block = chain.height - 1
        self._head = chain.head
        self._roots = chain.roots
        self._private = KeyValues(private_file)
        self._blocks = BlockFile(folder)
        self._newest: deque[Envelope] = deque(maxlen=_KEPT_IN_MEMORY)
        self._lock = threading.Lock()
        self._waiters = BlockWaiters(lambda: self.last_block)
        self._is_closed = False

    def submit(self, envelope: Envelope, private: Any = None) -> Receipt:
        transaction = open_envelope(envelope, self.ledger_id)
        self._roots.require_issued(transaction.signer, datetime.now(UTC))
        with self._while_open():
            draft = Draft(self._state, self._private)
            if not contract.submit(draft, transaction, private):
                first_block = self._block_of_tx.get(transaction.tx_id)
                assert first_block is not None
                return Receipt(transaction.tx_id, int(first_block))
            block = seal_block(self.last_block + 1, self._head, {"transactions": [envelope]}, self._writer)
            try:
                # The address goes first: a crash in between leaves a spare address, never a join without one.
                self._private.update(draft.private_writes)
                self._blocks.append(block)
            except sqlite3.OperationalError as error:
                raise OutcomeUnknown(f"the ledger could not be written: {error}") from None
            receipt = Receipt(transaction.tx_id, block.number)
            self._commit_state(draft, receipt)
            self.last_block, self._head = block.number, block.hash
            if len(block.body) > PAGE_BYTES // _KEPT_IN_MEMORY:
                self._newest.clear()
            else:
                self._newest.append(envelope)
            self._waiters.wake()
            return receipt

    def evaluate(self, method: str, params: Any, caller: Identity) -> dict[str, Any]:
        with self._while_open():
            return queries.evaluate(Draft(self._state, self._private), method, params, caller)

    def block_of(self, tx_id: str) -> int | None:
        with self._while_open():
            return int(block) if (block := self._block_of_tx.get(tx_id)) else None

    async def wait_for_block(self, after: int, seconds: float) -> None:
        await self._waiters.wait(after, seconds)

    def committed_after(self, block: int) -> tuple[list[Envelope], int]:
        bodies, size, through = [], 0, block
        with self._while_open():
            if block >= self.last_block:
                return [], block
            if (count := self.last_block - block) <= len(self._newest):  # What every follower asks for.
                return list(self._newest)[-count:], self.last_block
            for through, body in self._blocks.bodies_after(block):  # noqa: B007
                bodies.append(body)
                size += len(body)
                if size >= PAGE_BYTES:
                    break
        return [envelope for body in bodies for envelope in json.loads(body)["transactions"]], through

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            for store in self._blocks, self._private, self._state, self._block_of_tx:
                store.close()

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        """Hold the lock, or raise if the ledger is closed. A gateway that is stopping may have calls in flight."""
        with self._lock:
            if self._is_closed:
                raise LedgerUnavailable("its gateway is stopping")
            yield

    def _commit_state(self, draft: Draft, receipt: Receipt) -> None:
        self._state.update(draft.writes)
        self._block_of_tx.update({receipt.tx_id: b"%d" % receipt.block})
