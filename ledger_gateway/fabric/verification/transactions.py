"""An endorsed transaction, unwrapped. Each part is parsed when first asked for, and may raise DecodeError."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fabric_protos.common import common_pb2
from fabric_protos.ledger.rwset import rwset_pb2
from fabric_protos.ledger.rwset.kvrwset import kv_rwset_pb2
from fabric_protos.peer import (
    chaincode_event_pb2,
    chaincode_pb2,
    proposal_pb2,
    proposal_response_pb2,
    transaction_pb2,
)
from google.protobuf.message import DecodeError

from ..messages import Message


@dataclass(frozen=True)
class Key:
    """A key in a chaincode's state. In a private collection, `name` is the hash of the key, in hex."""

    namespace: str
    collection: str
    name: str


class EndorsedTransaction:
    """A view of the parts of a Fabric transaction's payload."""

    def __init__(self, payload: bytes) -> None:
        self._payload = common_pb2.Payload.FromString(payload)
        self.data: bytes = self._payload.data
        self.header = common_pb2.ChannelHeader.FromString(self._payload.header.channel_header)
        self.signed_by = common_pb2.SignatureHeader.FromString(self._payload.header.signature_header)

    @cached_property
    def chaincode(self) -> str:
        return str(proposal_pb2.ChaincodeHeaderExtension.FromString(self.header.extension).chaincode_id.name)

    @cached_property
    def action(self) -> Message:
        return proposal_pb2.ChaincodeAction.FromString(self._response.extension)

    @property
    def event(self) -> bytes:
        """The event's payload. The endorsers signed it whole, whereas a submitter can shift the arguments' bytes."""
        return bytes(chaincode_event_pb2.ChaincodeEvent.FromString(self.action.events).payload)

    @property
    def arguments(self) -> list[bytes]:
        """The arguments of the call, as its submitter gives them."""
        proposal = proposal_pb2.ChaincodeProposalPayload.FromString(self._endorsed.chaincode_proposal_payload)
        return list(chaincode_pb2.ChaincodeInvocationSpec.FromString(proposal.input).chaincode_spec.input.args)

    @property
    def endorsements(self) -> list[tuple[bytes, bytes, bytes]]:
        """Each endorser, with what it signed and its signature."""
        response = self._endorsed.action.proposal_response_payload
        return [(e.endorser, response + e.endorser, e.signature) for e in self._endorsed.action.endorsements]

    @property
    def has_its_own_id(self) -> bool:
        """Whether the transaction's id is the hash of its nonce and creator."""
        nonce, creator = self.signed_by.nonce, self.signed_by.creator
        return bool(nonce and self.header.tx_id == hashlib.sha256(nonce + creator).hexdigest())

    @property
    def is_consistent(self) -> bool:
        """Whether what the endorsers signed is the answer to this very call."""
        outer, action = self._only_action, self.action
        proposal = self._payload.header.channel_header + outer.header + self._endorsed.chaincode_proposal_payload
        event = chaincode_event_pb2.ChaincodeEvent.FromString(action.events)
        namespaces = [name for name, _, _ in self._sets]
        acting = common_pb2.SignatureHeader.FromString(outer.header)
        return bool(
            acting.nonce
            and acting.creator
            and self._endorsed.chaincode_proposal_payload
            and hashlib.sha256(proposal).digest() == self._response.proposal_hash
            and action.chaincode_id.name == self.chaincode != ""
            and action.chaincode_id.version
            and (not action.events or event.chaincode_id == self.chaincode)
            and len(set(namespaces)) == len(namespaces)
        )

    def reads(self) -> Iterator[tuple[Key, bytes]]:
        """Yield each key that it read, with the version that it saw: empty if there was none."""
        for namespace, public, private in self._sets:
            for read in public.reads:
                yield Key(namespace, "", read.key), _version(read)
            for collection, hashed in private:
                for read in hashed.hashed_reads:
                    yield Key(namespace, collection, read.key_hash.hex()), _version(read)

    @cached_property
    def writes(self) -> dict[Key, bytes | None]:
        """The keys that it writes, with their values. None deletes the key."""
        writes = {}
        for namespace, public, private in self._sets:
            for write in public.writes:
                writes[Key(namespace, "", write.key)] = None if write.is_delete else write.value
            for collection, hashed in private:
                for write in hashed.hashed_writes:
                    writes[Key(namespace, collection, write.key_hash.hex())] = (
                        None if write.is_delete else write.value_hash
                    )
        return writes

    @property
    def reads_a_range(self) -> bool:
        return any(public.range_queries_info for _, public, _ in self._sets)

    @cached_property
    def _only_action(self) -> Message:
        actions = transaction_pb2.Transaction.FromString(self.data).actions
        if len(actions) != 1:
            raise DecodeError("a transaction has one action")
        return actions[0]

    @cached_property
    def _endorsed(self) -> Message:
        return transaction_pb2.ChaincodeActionPayload.FromString(self._only_action.payload)

    @cached_property
    def _response(self) -> Message:
        return proposal_response_pb2.ProposalResponsePayload.FromString(self._endorsed.action.proposal_response_payload)

    @cached_property
    def _sets(self) -> list[tuple[str, Message, list[tuple[str, Message]]]]:
        return [
            (
                space.namespace,
                kv_rwset_pb2.KVRWSet.FromString(space.rwset),
                [
                    (c.collection_name, kv_rwset_pb2.HashedRWSet.FromString(c.hashed_rwset))
                    for c in space.collection_hashed_rwset
                ],
            )
            for space in rwset_pb2.TxReadWriteSet.FromString(self.action.results).ns_rwset
        ]


def version_of(block: int, position: int) -> bytes:
    """Return the version that a transaction at this place gives to the keys that it writes."""
    return b"%d.%d" % (block, position)


def _version(read: Message) -> bytes:
    return version_of(read.version.block_num, read.version.tx_num) if read.HasField("version") else b""
