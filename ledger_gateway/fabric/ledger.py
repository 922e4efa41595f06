"""The `Ledger` interface on a Fabric channel, for one organisation."""

import json
import threading
from collections.abc import Iterator
from typing import Any

from fabric_protos.common import common_pb2
from fabric_protos.peer import transaction_pb2

from fedwitness.chaincode.envelope import Envelope, Identity, open_envelope

from ..block_waiters import BlockWaiters
from ..ledger import PAGE_BYTES, LedgerUnavailable, OrdererRefused, OutcomeUnknown, Receipt
from ..world_state import KeyValues
from .calls import ledger_id_of
from .connection import Connection
from .messages import Message, Proposal, signed_payload
from .peer import FabricError, NotSent, Peer
from .peers import RETRY_SECONDS, Peers
from .verification.transactions import EndorsedTransaction


class FabricLedger:
    """Submits and queries through an organisation's peers, and follows the channel's blocks in the background.

    `last_block` is the newest block that holds one of the contract's transactions.

    It reads events out of whole blocks. Fabric's stream of events does not say how far it has searched, so
    after each break it would search other chaincodes' history again.
    """

    is_remote = True

    def __init__(self, connection: Connection, retry_seconds: float = RETRY_SECONDS) -> None:
        self._connection = connection
        self._peers = Peers(connection, retry_seconds)
        self.ledger_id = ledger_id_of(connection.channel, connection.chaincode)
        self.last_block = 0
        self._height = 0
        self._events = KeyValues()
        self._changed = threading.Condition()
        self._waiters = BlockWaiters(lambda: self.last_block)
        self._follower = threading.Thread(target=self._peers.follow_blocks, args=(self._receive,), daemon=True)
        self._follower.start()

    def catch_up(self) -> None:
        """Wait until the blocks that the channel has now have been read."""
        if not self._has_read(self._peers.newest_block()):
            raise LedgerUnavailable(f"no peer delivered block {self._height}")

    def submit(self, envelope: Envelope, private: Any = None) -> Receipt:
        """Endorse, order and await a transaction. Any failure but a refusal is retried: a record applies only once."""
        tx_id = open_envelope(envelope, self.ledger_id).tx_id
        transient = {} if private is None else {"private": json.dumps(private).encode()}
        in_doubt: set[str] = set()

        def commit(peer: Peer) -> int:
            """Commit through `peer`, and return the number of a block at or after the one that holds the record."""
            proposal = self._proposal(envelope["method"], envelope, transient=transient)
            payload = peer.endorse(proposal)
            if not EndorsedTransaction(payload).action.events:
                return peer.last_block()  # It is on the ledger already.
            in_doubt.add(proposal.tx_id)
            try:
                peer.submit(proposal.tx_id, signed_payload(peer.signer, payload))
            except (NotSent, OrdererRefused):
                in_doubt.remove(proposal.tx_id)
                raise
            code, block = peer.commit_status(proposal.tx_id)
            in_doubt.remove(proposal.tx_id)
            if code != "VALID":
                # After a lost race, the contract itself says on the next try whether the record is late.
                raise FabricError(f"Fabric marked the transaction {code} in block {block}")
            return block

        try:
            committed_by = self._peers.attempt(commit, self.last_block)
        except (LedgerUnavailable, OrdererRefused) as error:
            if in_doubt:
                raise OutcomeUnknown(str(error)) from None
            raise
        self._has_read(committed_by)
        if (block := self.block_of(tx_id)) is None:
            raise OutcomeUnknown("a peer reported the commit, but no peer has delivered its block")
        return Receipt(tx_id, block)

    def evaluate(self, method: str, params: Any, caller: Identity) -> dict[str, Any]:
        proposal = self._proposal(method, params, caller.der)
        answer: dict[str, Any] = json.loads(self._peers.attempt(lambda peer: peer.evaluate(proposal), self.last_block))
        return answer

    def block_of(self, tx_id: str) -> int | None:
        with self._changed:
            return int(block) if (block := self._events.get(f"tx/{tx_id}")) else None

    async def wait_for_block(self, after: int, seconds: float) -> None:
        await self._waiters.wait(after, seconds)

    def committed_after(self, block: int) -> tuple[list[Envelope], int]:
        pages, size = [], 0
        with self._changed:
            for key, envelopes in self._events.scan(_block_key(block + 1), "block/~"):
                pages.append(envelopes)
                block, size = int(key.removeprefix("block/")), size + len(envelopes)
                if size >= PAGE_BYTES:
                    break
        return [envelope for page in pages for envelope in json.loads(page)], block

    def close(self) -> None:
        self._peers.close()
        self._follower.join()
        with self._changed:
            self._events.close()

    def _proposal(self, method: str, content: Any, *more: bytes, transient: dict[str, bytes] | None = None) -> Proposal:
        arguments = [method.encode(), json.dumps(content, separators=(",", ":")).encode(), *more]
        return Proposal.new(
            self._peers.signer, self._connection.channel, self._connection.chaincode, arguments, transient
        )

    def _has_read(self, number: int) -> bool:
        """Wait until block `number` has been read. Return False if blocks stop coming."""
        with self._changed:
            while self._height <= number:
                if not self._changed.wait(RETRY_SECONDS):
                    return False
        return True

    def _receive(self, block: Message) -> None:
        number = block.header.number
        events = [payload.partition(b" ") for payload in _events_in(block, self._connection.chaincode)]
        index = {f"tx/{tx_id.decode()}": b"%d" % number for tx_id, _, _ in events}
        with self._changed:
            if events:
                self._events.update(index | {_block_key(number): b"[%s]" % b",".join(event[2] for event in events)})
                self.last_block = number
                self._waiters.wake()
            self._height = number + 1
            self._changed.notify_all()


def _events_in(block: Message, chaincode: str) -> Iterator[bytes]:
    """Yield the payloads of the chaincode's events in a block. Only valid transactions count, or are sure to parse."""
    flags = block.metadata.metadata[common_pb2.TRANSACTIONS_FILTER]
    for data, flag in zip(block.data.data, flags, strict=False):
        if flag == transaction_pb2.VALID:
            sent = EndorsedTransaction(common_pb2.Envelope.FromString(data).payload)
            if sent.header.type == common_pb2.ENDORSER_TRANSACTION and sent.chaincode == chaincode and sent.event:
                yield sent.event


def _block_key(number: int) -> str:
    return f"block/{number:020d}"
