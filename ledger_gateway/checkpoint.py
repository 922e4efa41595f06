"""A checkpoint of a ledger. An auditor keeps one elsewhere, since a ledger cannot show that it was cut or rewritten."""

from typing import Annotated, Literal

from pydantic import Field

from fedwitness.chaincode.records import Digest, Strict


class Checkpoint(Strict):
    """Identifies a ledger and its state at one height.

    `trust_root` stands for block 0, which holds the certificate authorities. `head` is the last block's hash.
    In format 2, which is for a shared Fabric channel, it also covers a digest of the consortium's own transactions.
    """

    format: Literal[1, 2]
    trust_root: Digest
    height: Annotated[int, Field(ge=1)]
    head: Digest

    @classmethod
    def of(cls, trust_root: str, height: int, block_hash: str, head: str) -> "Checkpoint":
        """Return a checkpoint in the format that its `head` needs."""
        return cls(format=1 if head == block_hash else 2, trust_root=trust_root, height=height, head=head)
