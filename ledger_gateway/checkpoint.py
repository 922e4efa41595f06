"""A checkpoint of a ledger. An auditor keeps one elsewhere, since a ledger cannot show that it was cut or rewritten."""

from typing import Annotated, Literal

from pydantic import Field

from fedwitness.chaincode.records import Digest, Strict


class Checkpoint(Strict):
    """Identifies a ledger and its state at one height.

    `trust_root` stands for block 0, which holds the certificate authorities. `head` is the last block's hash.
    """

    format: Literal[1]
    trust_root: Digest
    height: Annotated[int, Field(ge=1)]
    head: Digest
