"""Builds and signs Fabric's messages."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fabric_protos.common import common_pb2
from fabric_protos.peer import chaincode_pb2, proposal_pb2, transaction_pb2

from .msp import MspSigner

# The bindings ship without type stubs.
Message = Any


def packed(message: Message) -> bytes:
    """Serialise a protobuf message deterministically."""
    return bytes(message.SerializeToString(deterministic=True))


def signature_header(signer: MspSigner) -> Message:
    """Build a header that names the signer, with a new nonce."""
    return common_pb2.SignatureHeader(creator=signer.creator, nonce=secrets.token_bytes(24))


def _header(signer: MspSigner, kind: int, channel: str, extension: bytes = b"") -> tuple[Message, str]:
    signed_by = signature_header(signer)
    tx_id = hashlib.sha256(signed_by.nonce + signed_by.creator).hexdigest()
    about = common_pb2.ChannelHeader(type=kind, channel_id=channel, tx_id=tx_id, extension=extension)
    about.timestamp.GetCurrentTime()
    return common_pb2.Header(channel_header=packed(about), signature_header=packed(signed_by)), tx_id


def signed_payload(signer: MspSigner, payload: bytes) -> Message:
    """Sign a serialised payload, and return Fabric's envelope."""
    return common_pb2.Envelope(payload=payload, signature=signer.sign(payload))


def signed_envelope(signer: MspSigner, kind: int, channel: str, data: Message) -> Message:
    """Wrap `data` in a payload of the header type `kind`, and sign it."""
    header, _ = _header(signer, kind, channel)
    return signed_payload(signer, packed(common_pb2.Payload(header=header, data=packed(data))))


@dataclass(frozen=True)
class Proposal:
    """A signed call of a chaincode. `public_input` is what goes in the block: it has no transient data."""

    tx_id: str
    signed: Message
    header: Message
    public_input: bytes

    @classmethod
    def new(
        cls,
        signer: MspSigner,
        channel: str,
        chaincode: str,
        arguments: Sequence[bytes],
        transient: Mapping[str, bytes] | None = None,
    ) -> "Proposal":
        name = chaincode_pb2.ChaincodeID(name=chaincode)
        extension = packed(proposal_pb2.ChaincodeHeaderExtension(chaincode_id=name))
        header, tx_id = _header(signer, common_pb2.ENDORSER_TRANSACTION, channel, extension)
        call = packed(
            chaincode_pb2.ChaincodeInvocationSpec(chaincode_spec={"chaincode_id": name, "input": {"args": arguments}})
        )
        payload = proposal_pb2.ChaincodeProposalPayload(input=call, TransientMap=transient)
        proposal = packed(proposal_pb2.Proposal(header=packed(header), payload=packed(payload)))
        signed = proposal_pb2.SignedProposal(proposal_bytes=proposal, signature=signer.sign(proposal))
        return cls(tx_id, signed, header, packed(proposal_pb2.ChaincodeProposalPayload(input=call)))

    def transaction(self, signer: MspSigner, responses: Sequence[Message]) -> Message:
        """Build the envelope for the orderer, from endorsements that the caller gathered itself."""
        endorsed = transaction_pb2.ChaincodeActionPayload(
            chaincode_proposal_payload=self.public_input,
            action={
                "proposal_response_payload": responses[0].payload,
                "endorsements": [response.endorsement for response in responses],
            },
        )
        action = {"header": self.header.signature_header, "payload": packed(endorsed)}
        data = packed(transaction_pb2.Transaction(actions=[action]))
        return signed_payload(signer, packed(common_pb2.Payload(header=self.header, data=data)))
