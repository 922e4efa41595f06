"""The interface that the gateway and the audit use for any ledger, and its errors."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fedwitness.chaincode.envelope import Envelope, Identity, Transaction

from .checkpoint import Checkpoint

PAGE_BYTES = 2**21
# Marks a folder as an export of Fabric's blocks. It is named here, where no extra is needed to see it.
FABRIC_MANIFEST = "fabric.json"


@dataclass(frozen=True)
class Receipt:
    """The id of a committed transaction, and the number of its block."""

    tx_id: str
    block: int


@dataclass(frozen=True)
class Rejected:
    """A signed record in a transaction that Fabric rightly marked invalid, with Fabric's code."""

    transaction: Transaction
    code: str


@dataclass(frozen=True)
class VerifiedBlock:
    """A block with valid links, signatures and certificates. Its records have not been run through the contract."""

    number: int
    hash: str
    trust_root: str
    transactions: list[Transaction]
    rejected: list[Rejected] = field(default_factory=list)
    #: On Fabric, the `head` of a checkpoint that ends here. On a shared channel, that is not the block's hash.
    head: str | None = None
    #: Whether others' transactions were taken out of it.
    is_partial: bool = False

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint that ends on this block."""
        return Checkpoint.of(self.trust_root, self.number + 1, self.hash, self.head or self.hash)


class LedgerUnavailable(Exception):
    """The ledger could not be reached, and nothing was written."""


class OrdererRefused(Exception):
    """Fabric's ordering service turned the transaction down. Nothing was written, and a retry would fail too."""


class OutcomeUnknown(Exception):
    """The transaction was sent, and may or may not be committed. Sending it again is safe."""


class BrokenChain(Exception):
    """The stored blocks are not what their writer signed."""

    def __init__(self, code: str, block: int | None, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.block = block


class CannotOpenLedger(Exception):
    """The blocks cannot be verified either way: there are none here, or this release cannot read them."""


@contextmanager
def create_atomically(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and rename it to `folder` when the block ends.

    A ledger's folder thus appears with its first block in it, so an empty one is always damage.
    """
    draft = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(draft, ignore_errors=True)  # From a writer that was killed.
    draft.mkdir(parents=True)
    yield draft
    draft.rename(folder)


class Ledger(Protocol):
    """Runs the contract on a ledger. Its methods raise `Refusal`, or one of this module's errors."""

    #: Whether its methods wait for other hosts. If not, a gateway calls them from its event loop.
    is_remote: bool

    @property
    def ledger_id(self) -> str: ...

    @property
    def last_block(self) -> int: ...

    def submit(self, envelope: Envelope, private: Any = None) -> Receipt:
        """Run a transaction, and wait until it is committed."""

    def evaluate(self, method: str, params: Any, caller: Identity) -> dict[str, Any]:
        """Answer a query for `caller`. It writes nothing."""

    def block_of(self, tx_id: str) -> int | None:
        """Return the number of the block that holds this transaction, if one does."""

    async def wait_for_block(self, after: int, seconds: float) -> None:
        """Return when there is a block past number `after`, or when the time is up. It may return sooner."""

    def committed_after(self, block: int) -> tuple[list[Envelope], int]:
        """Return the next page of transactions after `block`, and the number of the last block that it covers."""
