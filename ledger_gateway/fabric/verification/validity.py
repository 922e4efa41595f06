"""Recomputes each transaction's validity, since whoever holds a block can change its flags."""

import json
from contextlib import suppress
from dataclasses import astuple, dataclass

from fabric_protos.common import common_pb2
from fabric_protos.peer import transaction_pb2
from google.protobuf.message import DecodeError

from ...world_state import KeyValues
from ..messages import Message
from ..redaction import Subject
from .channel_config import ChannelConfig
from .endorsement import LIFECYCLE, Definitions
from .transactions import EndorsedTransaction, Key, version_of

VALID = "VALID"


@dataclass(frozen=True)
class Validation:
    """A transaction's validation code, as Fabric names it. `transaction` is set only if it concerns the contract."""

    code: str
    transaction: EndorsedTransaction | None = None


class Validator:
    """Validates transactions that concern one chaincode or its definition. For other chaincodes, the flag stands."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._chaincode = subject, subject.chaincode
        #: Whether transactions were taken out of the blocks so far. What rests on those cannot be recomputed.
        self.has_gaps = False
        self._definitions = Definitions()
        self._seen = KeyValues()

    def validate_block(
        self, number: int, envelopes: list[Message], flags: bytes, config: ChannelConfig
    ) -> list[Validation]:
        """Validate the next block's transactions, and record the writes of the valid ones."""
        block = _BlockInProgress(self._seen)
        validations = []
        for position, (envelope, flag) in enumerate(zip(envelopes, flags, strict=True)):
            validation = Validation("BAD_PAYLOAD")
            if not envelope.payload:
                validations.append(validation)
                continue
            with suppress(DecodeError):
                transaction = EndorsedTransaction(envelope.payload)
                block.ids.add(transaction.header.tx_id)
                touched = {transaction.chaincode, *(key.namespace for key in transaction.writes)}
                if touched & {self._chaincode, LIFECYCLE}:
                    code = self._validate(transaction, envelope, flag, block, config)
                else:
                    code = VALID if flag == transaction_pb2.VALID else "INVALID_OTHER_REASON"
                if code == VALID:
                    block.write(transaction.writes, version_of(number, position))
                validation = Validation(code, transaction if self._chaincode in touched else None)
            validations.append(validation)
        self._definitions.commit(block.commit())
        return validations

    def close(self) -> None:
        self._seen.close()

    def _validate(
        self,
        transaction: EndorsedTransaction,
        envelope: Message,
        flag: int,
        block: "_BlockInProgress",
        config: ChannelConfig,
    ) -> str:
        """Return a transaction's validation code. The checks run in Fabric's own order."""
        header = transaction.header
        if (header.type, header.epoch, header.channel_id) != (
            common_pb2.ENDORSER_TRANSACTION,
            0,
            config.channel,
        ):
            return "BAD_COMMON_HEADER"
        if not config.membership.signers([(transaction.signed_by.creator, envelope.payload, envelope.signature)]):
            return "BAD_CREATOR_SIGNATURE"
        if not transaction.has_its_own_id:
            return "BAD_PROPOSAL_TXID"
        if not transaction.is_consistent:
            return "INVALID_ENDORSER_TRANSACTION"
        if block.is_taken(header.tx_id) or (self.has_gaps and flag == transaction_pb2.DUPLICATE_TXID):
            return "DUPLICATE_TXID"
        if not self._definitions.is_endorsed(transaction, config):
            return "ENDORSEMENT_POLICY_FAILURE"
        block.endorsed_ids.add(header.tx_id)
        for key, version in transaction.reads():
            if self.has_gaps and key.namespace != LIFECYCLE and not self._subject.owns(key):
                if flag == transaction_pb2.MVCC_READ_CONFLICT:
                    return "MVCC_READ_CONFLICT"
            elif not block.is_current(key, version):
                return "MVCC_READ_CONFLICT"
        # Only a query reads a range. Sent for ordering anyway, it changes nothing whichever way it went.
        if transaction.reads_a_range and not transaction.writes and flag == transaction_pb2.PHANTOM_READ_CONFLICT:
            return "PHANTOM_READ_CONFLICT"
        return VALID


class _BlockInProgress:
    """The transaction ids and key versions before a block, and what the block has added so far."""

    def __init__(self, before: KeyValues) -> None:
        self._before = before
        self.ids: set[str] = set()
        self.endorsed_ids: set[str] = set()
        self._versions: dict[Key, bytes] = {}
        self._writes: dict[Key, bytes | None] = {}

    def is_taken(self, tx_id: str) -> bool:
        return tx_id in self.endorsed_ids or self._before.get(json.dumps(tx_id)) is not None

    def is_current(self, key: Key, version: bytes) -> bool:
        return key not in self._versions and (self._before.get(json.dumps(astuple(key))) or b"") == version

    def write(self, writes: dict[Key, bytes | None], version: bytes) -> None:
        self._writes |= writes
        self._versions |= {key: b"" if value is None else version for key, value in writes.items()}

    def commit(self) -> dict[Key, bytes | None]:
        versions = {json.dumps(astuple(key)): version for key, version in self._versions.items()}
        self._before.update(versions | {json.dumps(tx_id): b"" for tx_id in self.ids})
        return self._writes
