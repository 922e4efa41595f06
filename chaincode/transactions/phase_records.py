"""The records of secure aggregation's phases: the server's requests, and the clients' replies."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ..fields import MAX_GROUPS, MAX_MODEL_BYTES, MAX_SUMMED, Digest, Exclusion, FileRef, Name, RoundId, Strict
from .base import Record

Summed = Annotated[list[Name], Field(max_length=MAX_SUMMED)]
#: 32 bytes in hex: a seed or a share, open or encrypted.
Secret = Digest
Secrets = Annotated[dict[Name, Secret], Field(max_length=MAX_SUMMED)]
#: Eight projections of a vector, as little-endian 64-bit integers in hex.
Tag = Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]
WithdrawReason = Literal[
    "too-few", "not-a-peer", "bad-request", "unconfirmed", "too-coarse", "out-of-turn", "restarted"
]


class Phase(Record):
    """A message in one group's sequence of steps. A step is a request and the replies to it."""

    round_id: RoundId
    group: Annotated[int, Field(ge=0, lt=MAX_GROUPS)]
    step: Annotated[int, Field(ge=1, le=1000)]
    phase: str


class Request(Phase):
    """The server's message, which accounts for each client of the step before as one of `clients` or `excluded`.

    `inputs_sha256` digests the replies that it read, which are those of all but `silent`. In step 1, it digests the
    keys of `clients`.
    """

    #: The phases that it may come after. None is the start.
    follows: ClassVar[tuple[str | None, ...]]

    previous_tx_id: Digest | None
    clients: Summed
    excluded: Annotated[dict[Name, Exclusion], Field(max_length=MAX_SUMMED)]
    silent: Summed
    inputs_sha256: Digest


class Reply(Phase):
    """A client's answer to one request."""

    #: The phases that it answers.
    answers: ClassVar[tuple[str, ...]]

    request_tx_id: Digest


class VectorFile(Strict):
    """The fields of a record that names a file of integers."""

    sha256: Digest
    size: Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]

    @property
    def file(self) -> FileRef:
        return FileRef(sha256=self.sha256, size=self.size)


class RosterRequest(Request):
    """Starts an attempt: `clients` are to mask their updates against each other, with the keys of this digest."""

    follows = (None, "sum")
    phase: Literal["roster"] = "roster"
    keys_sha256: Digest


class Masked(Reply, VectorFile):
    """Names a client's masked vector."""

    answers = ("roster",)
    phase: Literal["masked"] = "masked"


class SumRequest(Request, VectorFile):
    """Names the sum of the masked vectors of `clients`, and gives its tag."""

    follows = ("roster",)
    phase: Literal["sum"] = "sum"
    tag: Tag


class EscrowShare(Strict):
    """A share of a client's seed, encrypted for one guardian, with the digest of the open share."""

    encrypted: Secret
    sha256: Digest


class Confirm(Reply):
    """Gives the tag of a client's own vector, and commits to the seed of its own mask.

    `sealed` holds the seed that it shares with each client of the roster who is not in the sum, encrypted by its own.
    """

    answers = ("sum",)
    phase: Literal["confirm"] = "confirm"
    tag: Tag
    seed_sha256: Digest
    sealed: Secrets
    escrow: Annotated[dict[Name, EscrowShare], Field(max_length=MAX_SUMMED)]


class UnmaskRequest(Request):
    """Says that all have confirmed the sum, and asks for their seeds."""

    follows = ("sum",)
    phase: Literal["unmask"] = "unmask"


class Open(Reply):
    """Opens the seed of a client's own mask."""

    answers = ("unmask",)
    phase: Literal["open"] = "open"
    seed: Secret


class RecoverRequest(Request):
    """Asks the guardians for their shares of the seeds that were not opened."""

    follows = ("unmask",)
    phase: Literal["recover"] = "recover"
    missing: Summed


class Shares(Reply):
    """Opens a guardian's shares, by dealer."""

    answers = ("recover",)
    phase: Literal["shares"] = "shares"
    shares: Secrets


class Withdraw(Reply):
    """Refuses a request, so that the server need not wait."""

    answers = ("roster", "sum", "unmask", "recover")
    phase: Literal["withdraw"] = "withdraw"
    reason: WithdrawReason


class Result(Request):
    """Ends a group's part in a round. It has the seed of each of `clients` if their sum is open, and else none."""

    follows = (None, "roster", "sum", "unmask", "recover")
    phase: Literal["result"] = "result"
    seeds: Secrets


REQUESTS: tuple[type[Request], ...] = (RosterRequest, SumRequest, UnmaskRequest, RecoverRequest, Result)
REPLIES: tuple[type[Reply], ...] = (Masked, Confirm, Open, Shares, Withdraw)
