"""Verifies Fabric's blocks, and gives their transactions in the same form as the embedded ledger does."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from fabric_protos.common import common_pb2, configtx_pb2
from google.protobuf.message import DecodeError

from fedwitness.chaincode.envelope import Transaction
from fedwitness.chaincode.refusal import Refusal

from ...ledger import BrokenChain, Rejected, VerifiedBlock
from ..block_files import PARTIAL_FORMAT, Manifest, header_bytes, header_hash
from ..calls import ledger_id_of, read_event
from ..messages import Message, packed
from ..redaction import SubjectDigest, flags_of, is_partial, require_whole_data
from .channel_config import ChannelConfig, UnauthorisedChange
from .transactions import EndorsedTransaction
from .validity import VALID, Validation, Validator


def verified_blocks(blocks: Iterable[Message], manifest: Manifest) -> Iterator[VerifiedBlock]:
    """Verify and yield each block in order. Raises `BrokenChain` at the first damage."""
    with closing(ChainVerifier(manifest)) as chain:
        yield from map(chain.verify, blocks)


class ChainVerifier:
    """Verifies blocks in order. Block 0 is unsigned: it names the organisations that later ones are checked against."""

    _config: ChannelConfig
    _trust_root: str

    def __init__(self, manifest: Manifest) -> None:
        self.height = 0
        self._manifest, self._subject = manifest, manifest.subject
        self._validator = Validator(self._subject)
        self._digest = SubjectDigest()
        self._head = b""

    def verify(self, block: Message) -> VerifiedBlock:
        """Verify the next block and return its transactions. Raises `BrokenChain`."""
        try:
            verified = self._verify(self.height, block)
        except DecodeError:
            raise BrokenChain("block-unreadable", self.height, "it is not a Fabric block") from None
        self.height += 1
        return verified

    def close(self) -> None:
        self._validator.close()

    def _verify(self, number: int, block: Message) -> VerifiedBlock:
        partial = bool(number) and self._manifest.format == PARTIAL_FORMAT and is_partial(block)
        envelopes = self._check_links(number, block, partial)
        if number:
            self._check_signature(number, block.header, next(iter(block.metadata.metadata), b""), partial)
        self._validator.has_gaps |= partial
        flags = flags_of(block)
        if len(flags) != len(envelopes):
            raise BrokenChain("validation-flag", number, "it does not have one flag for each transaction")
        if number == 0 or _is_config(envelopes):
            self._configure(number, block, EndorsedTransaction(envelopes[0].payload))
            validations = [Validation(VALID)]
        else:
            validations = self._validator.validate_block(number, envelopes, flags, self._config)
        for position, (validation, flag) in enumerate(zip(validations, flags, strict=False)):
            if (validation.code == VALID) != (flag == 0):
                said = "invalid" if flag else "valid"
                message = f"transaction {position} is flagged {said}, but the rules make it {validation.code}"
                raise BrokenChain("validation-flag", number, message)
        self._head = header_hash(block.header)
        self._digest = self._digest.after(block, self._subject)
        accepted, rejected = self._records(number, validations)
        return VerifiedBlock(
            number, self._head.hex(), self._trust_root, accepted, rejected, self._digest.head(self._head), partial
        )

    def _check_links(self, number: int, block: Message, partial: bool) -> list[Message]:
        header, data = block.header, block.data.data
        if header.number != number:
            raise BrokenChain("block-order", number, f"this place holds block {header.number}")
        if header.previous_hash != self._head:
            message = f"it follows {header.previous_hash.hex():.64}, but the block before is {self._head.hex()}"
            raise BrokenChain("block-link", number, message)
        if not partial:
            require_whole_data(block, number)
        envelopes = [common_pb2.Envelope.FromString(raw) for raw in data]
        # The hash is over the transactions joined, so it does not show where one ends and the next begins.
        is_whole = [
            (partial and not raw) or (e.payload and (e.signature or not number) and packed(e) == raw)
            for e, raw in zip(envelopes, data, strict=True)
        ]
        if not envelopes or not all(is_whole):
            raise BrokenChain("block-content", number, "its data is not a list of whole transactions")
        return envelopes

    def _check_signature(self, number: int, header: Message, metadata: bytes, partial: bool) -> None:
        signed = common_pb2.Metadata.FromString(metadata)
        signatures = [
            (
                common_pb2.SignatureHeader.FromString(one.signature_header).creator,
                signed.value + one.signature_header + header_bytes(header),
                one.signature,
            )
            for one in signed.signatures
        ]
        signers = self._config.membership.signers(signatures)
        if not self._config.policies.named("/Channel/Orderer/BlockValidation", signers):
            raise BrokenChain("block-signature", number, "no orderer of the channel signed its header")
        # The orderer signs the number of the last configuration too, so none can pass for another's transaction.
        if partial and common_pb2.OrdererBlockMetadata.FromString(signed.value).last_config.index == number:
            raise BrokenChain("block-content", number, "it changes the channel, and that change was taken out")

    def _configure(self, number: int, block: Message, transaction: EndorsedTransaction) -> None:
        envelope = configtx_pb2.ConfigEnvelope.FromString(transaction.data)
        if number == 0:
            self._config = ChannelConfig(transaction.header.channel_id, envelope.config)
            self._trust_root = self._manifest.trust_root(block)
            return
        try:
            self._config = self._config.changed_by(envelope)
        except UnauthorisedChange as error:
            raise BrokenChain("channel-change", number, f"it changes the channel without the right: {error}") from None

    def _records(self, number: int, validations: list[Validation]) -> tuple[list[Transaction], list[Rejected]]:
        ledger_id = ledger_id_of(self._config.channel, self._manifest.chaincode)
        accepted, rejected = [], []
        for validation in validations:
            sent = validation.transaction
            # A query, or a record that was there already, writes nothing even if it is sent for ordering.
            if sent is None or not any(key.namespace == self._manifest.chaincode for key in sent.writes):
                continue
            if validation.code != VALID:
                with suppress(Refusal, DecodeError):
                    rejected.append(Rejected(read_event(sent.event, ledger_id), validation.code))
                continue
            try:
                accepted.append(read_event(sent.event, ledger_id))
            except Refusal as refusal:
                message = f"the peers endorsed a write that is no signed record: {refusal}"
                raise BrokenChain("transaction-signature", number, message) from None
        return accepted, rejected


def _is_config(envelopes: list[Message]) -> bool:
    with suppress(DecodeError):
        return len(envelopes) == 1 and EndorsedTransaction(envelopes[0].payload).header.type == common_pb2.CONFIG
    return False
