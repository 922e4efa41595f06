"""Takes out of a block all that does not concern one consortium, and digests what remains.

In a partial block, an empty entry stands for a transaction that was taken out. The last entry is always empty, and
stands for all that followed. Its header and the orderer's signature still hold, but its data hash cannot be checked.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from fabric_protos.common import common_pb2
from fabric_protos.peer import transaction_pb2
from fabric_protos.peer.lifecycle import lifecycle_pb2
from google.protobuf.message import DecodeError

from fedwitness.chaincode.fields import NAME_PATTERN
from fedwitness.chaincode.task_ids import series_of

from ..ledger import BrokenChain
from .messages import Message
from .verification.endorsement import LIFECYCLE
from .verification.transactions import EndorsedTransaction, Key

_TASK_ID = re.compile(NAME_PATTERN)


@dataclass(frozen=True)
class Subject:
    """What an export is about: a chaincode, and the series of tasks that run on it."""

    chaincode: str
    series: frozenset[str]

    def owns(self, key: Key) -> bool:
        """Whether this is a public key of one of its tasks, or of the chaincode's definition."""
        if key.namespace == LIFECYCLE:
            return bool(self._definition.match(key.name))
        task_id = key.name.partition("/")[0]
        return (
            key.namespace == self.chaincode and bool(_TASK_ID.fullmatch(task_id)) and series_of(task_id) in self.series
        )

    def needed(self, block: Message) -> list[bool]:
        """Say for each transaction of a block whether an audit of these tasks needs it."""
        return [block.header.number == 0 or self._needs(raw) for raw in block.data.data]

    def has_record_in(self, block: Message) -> bool:
        """Whether a transaction of the block writes to one of its tasks."""
        for raw in block.data.data:
            with suppress(DecodeError):
                writes = EndorsedTransaction(common_pb2.Envelope.FromString(raw).payload).writes
                if any(key.namespace == self.chaincode and self.owns(key) for key in writes):
                    return True
        return False

    def _needs(self, raw: bytes) -> bool:
        with suppress(DecodeError):
            sent = EndorsedTransaction(common_pb2.Envelope.FromString(raw).payload)
            if sent.header.type == common_pb2.CONFIG or any(map(self.owns, sent.writes)):
                return True
            if sent.chaincode == LIFECYCLE and len(arguments := sent.arguments) == 2:
                # An approval writes only hashed keys, which the definition's commit then reads.
                approval = lifecycle_pb2.ApproveChaincodeDefinitionForMyOrgArgs.FromString(arguments[1])
                return bool(approval.name == self.chaincode)
        return False

    @cached_property
    def _definition(self) -> re.Pattern[str]:
        return re.compile(rf"namespaces/(fields|metadata)/{re.escape(self.chaincode)}(/|$)")


@dataclass(frozen=True)
class SubjectDigest:
    """A running digest of a subject's transactions, each with its place and its flag.

    It is the same for whole and for partial blocks. So a checkpoint that covers it shows that nothing was left out.
    """

    digest: bytes = b""
    #: Whether the channel has held anything else so far.
    is_shared: bool = False

    def after(self, block: Message, subject: Subject) -> "SubjectDigest":
        """Return the digest that also covers the next block."""
        needed, digest = subject.needed(block), self.digest
        for position, (raw, flag) in enumerate(zip(block.data.data, flags_of(block), strict=False)):
            if needed[position]:
                place = b"%d.%d.%d." % (block.header.number, position, flag)
                digest = hashlib.sha256(digest + place + raw).digest()
        return SubjectDigest(digest, self.is_shared or not all(needed))

    def head(self, header_hash: bytes) -> str:
        """Return the `head` of a checkpoint that ends on the block with this hash."""
        return hashlib.sha256(header_hash + self.digest).hexdigest() if self.is_shared else header_hash.hex()


def flags_of(block: Message) -> bytes:
    """Return a block's validation flags, one for each transaction."""
    return bytes([*block.metadata.metadata, b"", b"", b""][common_pb2.TRANSACTIONS_FILTER])


def is_partial(block: Message) -> bool:
    return bool(block.data.data) and not block.data.data[-1]


def require_whole_data(block: Message, number: int) -> None:
    """Raise `BrokenChain` unless the block's transactions have the hash that its header gives."""
    if (found := hashlib.sha256(b"".join(block.data.data)).digest()) != block.header.data_hash:
        message = f"its data hashes to {found.hex()}, its header says {block.header.data_hash.hex():.64}"
        raise BrokenChain("block-content", number, message)


def redacted(block: Message, number: int, subject: Subject) -> Message:
    """Return the block with only the subject's transactions. Raises `BrokenChain` at damage that this would hide."""
    if is_partial(block) or all(needed := subject.needed(block)):
        return block
    require_whole_data(block, number)
    if len(flags := flags_of(block)) != len(needed):
        raise BrokenChain("validation-flag", number, "it does not have one flag for each transaction")
    blank = b"", transaction_pb2.NOT_VALIDATED
    entries = [
        (raw, flag) if is_kept else blank for raw, flag, is_kept in zip(block.data.data, flags, needed, strict=True)
    ]
    while entries and entries[-1] == blank:
        entries.pop()
    data, kept_flags = zip(*entries, blank, strict=True)
    metadata = [block.metadata.metadata[common_pb2.SIGNATURES], b"", bytes(kept_flags)]
    return common_pb2.Block(
        header=block.header, data=common_pb2.BlockData(data=data), metadata=common_pb2.BlockMetadata(metadata=metadata)
    )
