"""A node's copy of its consortium's ledger, with its checkpoint. Roles that share a folder share both."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from fedwitness.ledger_gateway.block_copy import BlockCopy
from fedwitness.ledger_gateway.block_feed import BlockFeed
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.embedded.copy import EmbeddedCopy
from fedwitness.ledger_gateway.embedded.storage import recover
from fedwitness.ledger_gateway.ledger import Ledger, VerifiedBlock

from ..auditing.anchoring import read_checkpoint
from ..extras import needing
from ..runs.folder import RunFolder, write_json
from ..runs.locks import exclusive_lock

# In private/. It says that a gateway writes this folder's ledger and checkpoint, so that the nodes only read them.
_GATEWAYS = "gateway-ledger"


class Fork(Exception):
    """A block differs from the one that the copy has under its number."""

    def __init__(self, number: int, block: bytes) -> None:
        super().__init__(number)
        self.number = number
        self.block = block


def block_feed(home: RunFolder, ledger: Ledger, series: str) -> BlockFeed:
    """Return the feed with which a gateway hands out the blocks in its folder."""
    (home.private / _GATEWAYS).touch()
    return BlockFeed(ledger, series, _blocks_in(home, ledger.ledger_id, series).read)


class LedgerCopy:
    """Verifies blocks in order, and stores them in the folder's ledger/."""

    def __init__(self, home: RunFolder, ledger_id: str, series: str) -> None:
        self._home, self._ledger_id, self._series = home, ledger_id, series
        self._blocks = _blocks_in(home, ledger_id, series)
        self.verify = self._blocks.verify
        with exclusive_lock(home.private):
            if self._is_ours:
                recover(home.ledger)

    @property
    def fork_folder(self) -> RunFolder:
        return RunFolder(self._home.path / "fork")

    def checkpoint(self) -> Checkpoint | None:
        return read_checkpoint(self._home.checkpoint) if self._home.checkpoint.exists() else None

    def stored(self) -> Iterator[bytes]:
        """Yield the blocks that the folder has, unverified."""
        return self._blocks.read(0)

    def compare(self, number: int, block: bytes) -> bool:
        """Return whether the folder has this block. Raises `Fork` if it has another in its place."""
        if (own := next(self._blocks.read(number), None)) and self._blocks.hash_of(own) != self._blocks.hash_of(block):
            raise Fork(number, block)
        return own is not None

    def store(self, blocks: Sequence[bytes], last: VerifiedBlock) -> None:
        """Store the blocks that end with `last`, and move the checkpoint on to it."""
        first, new = last.number + 1 - len(blocks), list(blocks)
        with exclusive_lock(self._home.private):
            while new and self.compare(first, new[0]):  # Another role of this folder was quicker.
                first, _ = first + 1, new.pop(0)
            if not self._is_ours:
                return
            if new:
                self._blocks.append(first, new)
            if not (kept := self.checkpoint()) or kept.height <= last.number:
                write_json(self._home.checkpoint, last.checkpoint.model_dump(), durable=True)

    def keep_fork(self, blocks: Iterable[bytes]) -> None:
        """Write another history, from block 0 on, into fork/ledger."""
        folder, history = self.fork_folder, list(blocks)
        with exclusive_lock(self._home.private), closing(_blocks_in(folder, self._ledger_id, self._series)) as other:
            shutil.rmtree(folder.ledger, ignore_errors=True)
            other.append(0, history)

    def close(self) -> None:
        with exclusive_lock(self._home.private):
            self._blocks.close()

    @property
    def _is_ours(self) -> bool:
        return not (self._home.private / _GATEWAYS).exists()


def _blocks_in(home: RunFolder, ledger_id: str, series: str) -> BlockCopy:
    if not ledger_id.startswith("fabric/"):
        return EmbeddedCopy(home.ledger, ledger_id)
    with needing("fabric"):
        from fedwitness.ledger_gateway.fabric.copy import FabricCopy
    return FabricCopy(home.ledger, ledger_id.rpartition("/")[2], series)
