"""What an auditor keeps elsewhere, since a ledger alone cannot show that it was cut short or signed anew."""

from typing import Annotated, Literal

from pydantic import Field

from fedwitness.chaincode.records import Digest, Strict


class Checkpoint(Strict):
    """`trust_root` stands for block 0, which holds the authorities. `head` is the last block's hash."""

    format: Literal[1]
    trust_root: Digest
    height: Annotated[int, Field(ge=1)]
    head: Digest
