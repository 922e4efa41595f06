"""What the gateway and the audit ask of any ledger."""

from dataclasses import dataclass
from typing import Any, Protocol

from fedwitness.chaincode.envelope import Envelope, Identity, Transaction


@dataclass(frozen=True)
class Receipt:
    tx_id: str
    block: int


@dataclass(frozen=True)
class VerifiedBlock:
    """A block whose links, signatures and certificates hold. The contract has not judged it yet."""

    number: int
    hash: str
    ledger_id: str
    transactions: list[Transaction]


class BrokenChain(Exception):
    """The stored blocks are not what their writer signed."""

    def __init__(self, code: str, block: int | None, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.block = block


class CannotOpenLedger(Exception):
    """Nothing can be said about the blocks: there are none here, or this release cannot read them."""


class Ledger(Protocol):
    """`submit` waits for the commit, `evaluate` only reads. Both raise `Refusal`."""

    @property
    def ledger_id(self) -> str: ...

    @property
    def last_block(self) -> int: ...

    def submit(self, envelope: Envelope, private: Any = None) -> Receipt: ...

    def evaluate(self, method: str, params: Any, caller: Identity) -> dict[str, Any]: ...

    def wait_for_block(self, after: int, seconds: float) -> None:
        """Return when there is a block past number `after`, or when the time is up."""

    def committed_after(self, block: int) -> tuple[list[Envelope], int]:
        """The next transactions past `block`, and the number of the last block that they cover."""
