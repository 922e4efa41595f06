"""Holds a gateway to its receipts: each record that it acknowledged must be in the block that it named."""

import threading
from pathlib import Path

from pydantic import TypeAdapter

from fedwitness.ledger_gateway.ledger import Receipt, VerifiedBlock

from ..runs.folder import write_json
from .private_files import reading


class Receipts:
    """One node's receipts. Those whose blocks it has not seen yet are kept in `file`, so they outlast a restart."""

    def __init__(self, file: Path, node_id: str) -> None:
        self._file, self._node_id = file, node_id
        self._lock = threading.Lock()
        self._height = 0
        self._seen: dict[str, int] = {}
        with reading(file):
            self._open = TypeAdapter(dict[str, int]).validate_json(file.read_bytes()) if file.exists() else {}

    def add(self, receipt: Receipt) -> None:
        with self._lock:
            self._open[receipt.tx_id] = receipt.block
            write_json(self._file, self._open, durable=True)

    def see(self, block: VerifiedBlock) -> None:
        """Take in the ledger's next block."""
        with self._lock:
            self._height = block.number + 1
            self._seen |= {one.tx_id: block.number for one in block.transactions if one.record.node_id == self._node_id}

    def contradicted(self) -> Receipt | None:
        """Return a receipt whose block lacks its record, if there is one."""
        with self._lock:
            self._open = {tx_id: block for tx_id, block in self._open.items() if self._seen.get(tx_id) != block}
            return next((Receipt(tx_id, block) for tx_id, block in self._open.items() if block < self._height), None)
