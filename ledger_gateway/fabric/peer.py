"""A client for one peer's Gateway, Endorser and Deliver services."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from fabric_protos.common import common_pb2, ledger_pb2
from fabric_protos.gateway import gateway_pb2, gateway_pb2_grpc
from fabric_protos.orderer import ab_pb2
from fabric_protos.peer import events_pb2_grpc, peer_pb2_grpc, transaction_pb2
from google.rpc import status_pb2

from ..ledger import OrdererRefused
from .connection import Connection
from .messages import Message, Proposal, packed, signed_envelope
from .msp import MspSigner

MAX_MESSAGE_BYTES = 100 * 2**20
CALL_SECONDS = 15.0
PROBE_SECONDS = 3.0

GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.so_reuseport", 0),
]

_CHAINCODE_REFUSAL = re.compile(r"chaincode response 400, (.*)", re.DOTALL)
# An orderer's 4xx statuses, as a peer's gateway passes them on.
_ORDERER_REFUSAL = re.compile(
    r"received unsuccessful response from orderer: status=(BAD_REQUEST|FORBIDDEN|NOT_FOUND|REQUEST_ENTITY_TOO_LARGE)"
)
# With these, a peer's gateway ends a submission before it calls any orderer.
_NOT_SENT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.NOT_FOUND)


class FabricError(Exception):
    """A call to a Fabric node failed. `chaincode_refusal` is set if the first endorser's chaincode refused it."""

    def __init__(
        self, message: str, *, is_unreachable: bool = False, chaincode_refusal: str | None = None, msp_id: str = ""
    ) -> None:
        super().__init__(message)
        self.is_unreachable = is_unreachable
        self.chaincode_refusal = chaincode_refusal
        self.msp_id = msp_id


class NotSent(FabricError):
    """The peer gave the transaction to no orderer."""


def open_channel(address: str, tls_roots: bytes, tls_name: str | None = None) -> Any:
    """Open a gRPC channel over TLS. `tls_name` replaces the host name that the certificate must hold."""
    override = [("grpc.ssl_target_name_override", tls_name)] if tls_name else []
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(tls_roots), GRPC_OPTIONS + override)


@contextmanager
def translate_grpc_errors(address: str) -> Iterator[None]:
    """Turn a gRPC error raised in the block into a `FabricError`."""
    try:
        yield
    except grpc.RpcError as error:
        summary, details = error.details() or error.code().name, _details(error)
        # Later endorsers disagree with the first only while their ledgers differ, which passes.
        is_first = details and not summary.startswith("failed to collect enough")
        said = _CHAINCODE_REFUSAL.match(details[-1].message) if is_first else None
        raise FabricError(
            f"{address}: {'; '.join([summary, *(detail.message for detail in details)]):.600}",
            is_unreachable=error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED),
            chaincode_refusal=said[1] if said else None,
            msp_id=details[0].msp_id if details else "",
        ) from None


def _details(error: Any) -> list[Message]:
    """Return the causes in a gRPC error's trailer: one for each node that was asked."""
    trailer = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    return [gateway_pb2.ErrorDetail.FromString(d.value) for d in status_pb2.Status.FromString(trailer).details]


class Peer:
    """A gRPC connection to one peer. Its methods raise `FabricError`."""

    def __init__(self, address: str, connection: Connection, signer: MspSigner) -> None:
        self.address = address
        self.signer = signer
        self._channel = connection.channel
        self._chaincode = connection.chaincode
        self._grpc_channel = open_channel(address, connection.tls_roots, connection.tls_names.get(address))
        self._gateway = gateway_pb2_grpc.GatewayStub(self._grpc_channel)
        self._endorser = peer_pb2_grpc.EndorserStub(self._grpc_channel)
        self._deliver = events_pb2_grpc.DeliverStub(self._grpc_channel)

    def evaluate(self, proposal: Proposal) -> bytes:
        request = gateway_pb2.EvaluateRequest(
            transaction_id=proposal.tx_id, channel_id=self._channel, proposed_transaction=proposal.signed
        )
        return bytes(self._call(self._gateway.Evaluate, request).result.payload)

    def endorse(self, proposal: Proposal) -> bytes:
        """Gather endorsements, and return the transaction's payload for the caller to sign. Nothing is written yet."""
        request = gateway_pb2.EndorseRequest(
            transaction_id=proposal.tx_id, channel_id=self._channel, proposed_transaction=proposal.signed
        )
        return bytes(self._call(self._gateway.Endorse, request).prepared_transaction.payload)

    def submit(self, tx_id: str, envelope: Message) -> None:
        """Send a transaction to the orderers. After any error but `OrdererRefused` or `NotSent`, one may have it."""
        request = gateway_pb2.SubmitRequest(
            transaction_id=tx_id, channel_id=self._channel, prepared_transaction=envelope
        )
        with translate_grpc_errors(self.address):
            try:
                self._gateway.Submit(request, timeout=CALL_SECONDS)
            except grpc.RpcError as error:
                # Under Raft the first refusal is the summary. Under BFT each orderer's answer is a detail.
                answers = [detail.message for detail in _details(error)] or [error.details() or ""]
                if all(map(_ORDERER_REFUSAL.match, answers)):
                    cause = answers[0].partition("status=")[2]
                    raise OrdererRefused(f"the orderer refused the transaction: {cause:.600}") from None
                if error.code() in _NOT_SENT or answers == ["no orderer nodes available"]:
                    raise NotSent(f"{self.address}: {answers[0]:.600}") from None
                raise

    def commit_status(self, tx_id: str) -> tuple[str, int]:
        """Wait for the commit, and return the name of the transaction's validation code and its block number."""
        request = gateway_pb2.CommitStatusRequest(
            transaction_id=tx_id, channel_id=self._channel, identity=self.signer.creator
        )
        reply = self._call(self._gateway.CommitStatus, self._signed(gateway_pb2.SignedCommitStatusRequest, request))
        return transaction_pb2.TxValidationCode.Name(reply.result), reply.block_number

    def blocks(self, first: int, last: int, seconds: float) -> Iterator[Message]:
        """Yield whole blocks as this peer stored them, up to `last` or for `seconds`, whichever ends sooner."""
        seek = ab_pb2.SeekInfo(start={"specified": {"number": first}}, stop={"specified": {"number": last}})
        request = signed_envelope(self.signer, common_pb2.DELIVER_SEEK_INFO, self._channel, seek)
        for reply in self._stream(self._deliver.Deliver, iter([request]), seconds):
            if reply.HasField("block"):
                yield reply.block
            elif reply.status != common_pb2.SUCCESS:
                raise FabricError(f"{self.address} will not deliver blocks: {common_pb2.Status.Name(reply.status)}")

    def last_block(self) -> int:
        proposal = Proposal.new(self.signer, self._channel, "qscc", [b"GetChainInfo", self._channel.encode()])
        info = ledger_pb2.BlockchainInfo.FromString(self.process(proposal, PROBE_SECONDS).response.payload)
        return int(info.height) - 1

    def process(self, proposal: Proposal, seconds: float = CALL_SECONDS) -> Message:
        """Return this peer's own response to a proposal, with its endorsement."""
        reply = self._call(self._endorser.ProcessProposal, proposal.signed, seconds)
        if reply.response.status >= common_pb2.BAD_REQUEST:
            raise FabricError(f"{self.address}: {reply.response.message:.600}")
        return reply

    def close(self) -> None:
        self._grpc_channel.close()

    def _signed(self, kind: Any, request: Message) -> Message:
        content = packed(request)
        return kind(request=content, signature=self.signer.sign(content))

    def _call(self, method: Any, request: Message, seconds: float = CALL_SECONDS) -> Message:
        with translate_grpc_errors(self.address):
            return method(request, timeout=seconds)

    def _stream(self, method: Any, request: Any, seconds: float) -> Iterator[Message]:
        with translate_grpc_errors(self.address):
            try:
                yield from method(request, timeout=seconds)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise
