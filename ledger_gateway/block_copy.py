"""The interface of a node's copy of a ledger's blocks, which travel as strings of bytes."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from .ledger import VerifiedBlock


class BlockCopy(Protocol):
    """Reads, verifies and stores blocks in one ledger/ folder. Its methods raise `BrokenChain`."""

    def read(self, first: int) -> Iterator[bytes]:
        """Yield the stored blocks from this number on, unverified, as they are handed to a node."""

    def hash_of(self, block: bytes) -> str:
        """Return the hash of a block's header."""

    def verify(self, block: bytes) -> VerifiedBlock:
        """Verify the next block. The first is block 0."""

    def append(self, first: int, blocks: Sequence[bytes]) -> None:
        """Store blocks, of which the first has this number. All before it are stored, and none of these."""

    def close(self) -> None: ...
