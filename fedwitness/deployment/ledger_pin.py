"""Remembers which ledger a deployed node began on, how far that had come, and whose gateway served it."""

import threading
from pathlib import Path

from fedwitness.ledger_gateway.client import GatewayClient, TransientError
from fedwitness.ledger_gateway.ledger import Receipt

from ..errors import BadSetting
from ..runs.folder import replacing, write_json
from .private_files import reading


class LedgerPin:
    """Pins a node to the first ledger that it finds, and to every block for which it holds a receipt.

    A gateway whose whole folder was restored from a backup cannot tell that blocks are missing. Its nodes can.
    """

    def __init__(self, folder: Path, client: GatewayClient) -> None:
        self._id_file, self._block_file = folder / "ledger", folder / "last-block"
        self._client = client
        self._lock = threading.Lock()
        with reading(self._block_file) as file:
            self._last_block = int(file.read_bytes()) if file.exists() else 0

    @property
    def ledger_id(self) -> str:
        with reading(self._id_file) as file:
            return file.read_text("utf-8")

    def add_receipt(self, receipt: Receipt) -> None:
        with self._lock:
            if receipt.block > self._last_block:
                write_json(self._block_file, receipt.block, durable=True)
                self._last_block = receipt.block

    def require_same_ledger(self) -> None:
        needed, info = self._last_block, self._client.call("ledgerInfo")
        found = str(info.get("ledger_id"))
        if not self._id_file.exists():
            with replacing(self._id_file) as draft:
                draft.write_text(found, "utf-8")
        if found != self.ledger_id:
            raise BadSetting(
                "gateway", f"it has the ledger {found!r:.80}, and {self._id_file} names {self.ledger_id!r:.80}"
            )
        if not isinstance(last := info.get("last_block"), int) or last < needed:
            raise TransientError(
                f"its ledger ends at block {last!r:.20}, and this node's last record is in block {needed}. "
                "It is still catching up, or was cut or restored from an old backup"
            )


def note_gateway(folder: Path, public_key: str) -> None:
    """Store the key of the gateway that has the node's ledger."""
    with replacing(folder / "gateway-key") as draft:
        draft.write_text(public_key, "ascii")


def writes_embedded_ledger(folder: Path, public_key: str) -> bool:
    """Whether the node's ledger is an embedded one that this gateway writes. Earlier releases noted no gateway."""
    ledger, gateway = folder / "ledger", folder / "gateway-key"
    if not ledger.exists() or ledger.read_bytes().startswith(b"fabric/"):
        return False
    return not gateway.exists() or gateway.read_bytes() == public_key.encode()
