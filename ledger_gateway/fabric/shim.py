"""Fabric's chaincode protocol, as a service that peers connect to. It knows nothing of the contract."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import grpc
from fabric_protos.common import common_pb2
from fabric_protos.ledger.queryresult import kv_query_result_pb2
from fabric_protos.msp import identities_pb2
from fabric_protos.peer import chaincode_pb2, chaincode_shim_pb2_grpc, proposal_pb2, proposal_response_pb2
from fabric_protos.peer import chaincode_shim_pb2 as protocol

from .messages import Message, packed
from .peer import GRPC_OPTIONS

MAX_PEERS = 64
MAX_CONCURRENT_CALLS = 256

_Kind = protocol.ChaincodeMessage
_log = logging.getLogger(__name__)


class PeerRefused(Exception):
    """The peer would not do what the chaincode asked, or went away."""


@dataclass(frozen=True)
class Reply:
    """The chaincode's response to a call, with the name and payload of its event if it has one."""

    status: int
    payload: bytes = b""
    message: str = ""
    event: tuple[str, bytes] | None = None


class Call:
    """One invocation of the chaincode: its caller, its arguments and its state. Writes are sent at its end."""

    def __init__(self, message: Message, ask: Callable[[int, Message], bytes], read_batch: int) -> None:
        proposal = proposal_pb2.Proposal.FromString(message.proposal.proposal_bytes)
        header = common_pb2.Header.FromString(proposal.header)
        creator = common_pb2.SignatureHeader.FromString(header.signature_header).creator
        extension = common_pb2.ChannelHeader.FromString(header.channel_header).extension
        self.channel: str = message.channel_id
        self.chaincode: str = proposal_pb2.ChaincodeHeaderExtension.FromString(extension).chaincode_id.name
        self.caller_msp_id: str = identities_pb2.SerializedIdentity.FromString(creator).mspid
        self.arguments: list[bytes] = list(chaincode_pb2.ChaincodeInput.FromString(message.payload).args)
        self.transient = dict(proposal_pb2.ChaincodeProposalPayload.FromString(proposal.payload).TransientMap)
        self.writes: list[dict[str, Any]] = []
        self._ask = ask
        self._read_batch = read_batch

    def get(self, key: str, collection: str = "") -> bytes | None:
        return self._ask(_Kind.GET_STATE, protocol.GetState(key=key, collection=collection)) or None

    def get_many(self, keys: list[str]) -> list[bytes | None]:
        if not self._read_batch:  # A peer older than 3.1.
            return [self.get(key) for key in keys]
        values = []
        for start in range(0, len(keys), self._read_batch):
            request = protocol.GetStateMultiple(keys=keys[start : start + self._read_batch])
            values += protocol.GetStateMultipleResult.FromString(self._ask(_Kind.GET_STATE_MULTIPLE, request)).values
        return [value or None for value in values]

    def put(self, key: str, value: bytes, collection: str = "") -> None:
        self.writes.append({"key": key, "value": value, "collection": collection})

    def scan(self, start: str, end: str) -> Iterator[tuple[str, bytes]]:
        """Yield the keys and values from `start` up to `end`. The peer closes an unfinished scan when the call ends."""
        answer = self._ask(_Kind.GET_STATE_BY_RANGE, protocol.GetStateByRange(startKey=start, endKey=end))
        while True:
            page = protocol.QueryResponse.FromString(answer)
            for result in page.results:
                pair = kv_query_result_pb2.KV.FromString(result.resultBytes)
                yield pair.key, pair.value
            if not page.has_more:
                return
            answer = self._ask(_Kind.QUERY_STATE_NEXT, protocol.QueryStateNext(id=page.id))


Handler = Callable[[Call], Reply]


def serve_chaincode(address: str, package_id: str, handler: Handler, identity: bytes, peers_root: bytes) -> Any:
    """Start the chaincode service with mutual TLS, and return it. `identity` is a key and certificate in PEM."""
    calls = ThreadPoolExecutor(MAX_CONCURRENT_CALLS)

    class Service:
        def Connect(self, incoming: Iterator[Message], context: object) -> Iterator[Message]:
            return _Session(handler, calls).serve(package_id, incoming)

    server = grpc.server(ThreadPoolExecutor(MAX_PEERS), options=GRPC_OPTIONS)
    chaincode_shim_pb2_grpc.add_ChaincodeServicer_to_server(Service(), server)
    server.add_secure_port(address, grpc.ssl_server_credentials([(identity, identity)], peers_root, True))
    server.start()
    return server


class _Session:
    """One peer's stream, on which many calls are under way at once."""

    def __init__(self, handler: Handler, calls: ThreadPoolExecutor) -> None:
        self._handler = handler
        self._calls = calls
        self._outgoing: SimpleQueue[Message] = SimpleQueue()
        self._answers: dict[tuple[str, str], SimpleQueue[Message]] = {}
        self._read_batch = self._write_batch = 0

    def serve(self, package_id: str, incoming: Iterator[Message]) -> Iterator[Message]:
        self._outgoing.put(_Kind(type=_Kind.REGISTER, payload=packed(chaincode_pb2.ChaincodeID(name=package_id))))
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()
        while (message := self._outgoing.get()) is not None:
            yield message

    def _listen(self, incoming: Iterator[Message]) -> None:
        with suppress(grpc.RpcError):
            for message in incoming:
                key = message.channel_id, message.txid
                if message.type in (_Kind.TRANSACTION, _Kind.INIT):
                    answers = self._answers[key] = SimpleQueue()
                    self._calls.submit(self._run, message, answers)
                elif message.type in (_Kind.RESPONSE, _Kind.ERROR) and (waiting := self._answers.get(key)):
                    waiting.put(message)
                elif message.type == _Kind.KEEPALIVE:
                    self._outgoing.put(message)
                elif message.type == _Kind.READY:
                    offer = chaincode_pb2.ChaincodeAdditionalParams.FromString(message.payload)
                    self._read_batch = offer.max_size_get_multiple_keys if offer.use_get_multiple_keys else 0
                    self._write_batch = offer.max_size_write_batch if offer.use_write_batch else 0
        for waiting in list(self._answers.values()):
            waiting.put(_Kind(type=_Kind.ERROR, payload=b"the peer went away"))
        self._outgoing.put(None)

    def _run(self, message: Message, answers: SimpleQueue[Message]) -> None:
        address = {"txid": message.txid, "channel_id": message.channel_id}

        def ask(kind: int, request: Message) -> bytes:
            self._outgoing.put(_Kind(type=kind, payload=packed(request), **address))
            answer = answers.get()
            if answer.type == _Kind.ERROR:
                raise PeerRefused(answer.payload.decode(errors="replace"))
            return bytes(answer.payload)

        try:
            call = Call(message, ask, self._read_batch)
            reply = self._handler(call)
            if reply.status == common_pb2.SUCCESS:
                self._send_writes(call.writes, ask)
        except Exception as error:
            _log.exception("a call failed")
            reply = Reply(common_pb2.INTERNAL_SERVER_ERROR, message=f"{type(error).__name__}: {error}")
        self._answers.pop((message.channel_id, message.txid), None)
        response = proposal_response_pb2.Response(status=reply.status, message=reply.message, payload=reply.payload)
        event = reply.event and {"event_name": reply.event[0], "payload": reply.event[1]}
        self._outgoing.put(_Kind(type=_Kind.COMPLETED, payload=packed(response), chaincode_event=event, **address))

    def _send_writes(self, writes: list[dict[str, Any]], ask: Callable[[int, Message], bytes]) -> None:
        if not self._write_batch:  # A peer older than 3.1.
            for write in writes:
                ask(_Kind.PUT_STATE, protocol.PutState(**write))
            return
        for start in range(0, len(writes), self._write_batch):
            batch = [write | {"type": "PUT_STATE"} for write in writes[start : start + self._write_batch]]
            ask(_Kind.WRITE_BATCH_STATE, protocol.WriteBatchState(rec=batch))
