"""The `Ledger` interface on a Fabric channel, for one organisation."""

import json
import threading
from typing import Any

from fedwitness.chaincode.envelope import Envelope, Identity, open_envelope

from ..ledger import PAGE_BYTES, LedgerUnavailable, OutcomeUnknown, Receipt
from ..world_state import KeyValues
from .calls import FORMAT, INFO, ledger_id_of
from .connection import Connection
from .messages import Proposal, signed_payload
from .peer import CALL_SECONDS, FabricError, Peer
from .peers import PATIENCE_SECONDS, Peers
from .verification.transactions import EndorsedTransaction


def require_contract(peers: Peers, connection: Connection) -> None:
    """Raises `LedgerUnavailable` unless the channel can endorse this release's contract."""
    proposal = Proposal.new(peers.signer, connection.channel, connection.chaincode, [b"ledgerInfo"])
    answer = EndorsedTransaction(peers.attempt(lambda peer: peer.endorse(proposal))).action.response.payload
    if answer != INFO:
        raise LedgerUnavailable(f"chaincode {connection.chaincode} is not fedwitness's contract in format {FORMAT}")


class FabricLedger:
    """`last_block` is the newest block that holds one of the contract's transactions."""

    def __init__(self, connection: Connection, patience: float = PATIENCE_SECONDS) -> None:
        self._connection = connection
        self._peers = Peers(connection, patience)
        self.ledger_id = ledger_id_of(connection.channel, connection.chaincode)
        self.last_block = 0
        self._events = KeyValues()
        self._changed = threading.Condition()
        self._follower = threading.Thread(target=self._peers.follow_events, args=(self._receive,), daemon=True)
        self._follower.start()

    def submit(self, envelope: Envelope, private: Any = None) -> Receipt:
        """Any failure but a refusal is tried again, which is safe: the contract applies a record once."""
        tx_id = open_envelope(envelope, self.ledger_id).tx_id
        transient = {} if private is None else {"private": json.dumps(private).encode()}
        in_doubt: set[str] = set()

        def commit(peer: Peer) -> None:
            proposal = self._proposal(envelope["method"], envelope, transient=transient)
            payload = peer.endorse(proposal)
            if not EndorsedTransaction(payload).action.events:
                return  # It is on the ledger already.
            in_doubt.add(proposal.tx_id)
            peer.submit(proposal.tx_id, signed_payload(peer.signer, payload))
            code, block = peer.commit_status(proposal.tx_id)
            in_doubt.remove(proposal.tx_id)
            if code != "VALID":
                # After a lost race, the contract itself says on the next try whether the record is late.
                raise FabricError(f"Fabric marked the transaction {code} in block {block}")

        try:
            self._peers.attempt(commit, self.last_block)
        except LedgerUnavailable as error:
            if in_doubt:
                raise OutcomeUnknown(str(error)) from None
            raise
        with self._changed:
            while (block := self._events.get(f"tx/{tx_id}")) is None:
                if not self._changed.wait(CALL_SECONDS):
                    raise OutcomeUnknown("a peer reported the commit, but no peer has delivered its event")
        return Receipt(tx_id, int(block))

    def evaluate(self, method: str, params: Any, caller: Identity) -> dict[str, Any]:
        proposal = self._proposal(method, params, caller.der)
        answer: dict[str, Any] = json.loads(self._peers.attempt(lambda peer: peer.evaluate(proposal), self.last_block))
        return answer

    def wait_for_block(self, after: int, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.last_block > after, seconds)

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

    def _receive(self, block: int, payloads: list[bytes]) -> None:
        events = [payload.partition(b" ") for payload in payloads]
        index = {f"tx/{tx_id.decode()}": b"%d" % block for tx_id, _, _ in events}
        with self._changed:
            self._events.update(index | {_block_key(block): b"[%s]" % b",".join(event[2] for event in events)})
            self.last_block = block
            self._changed.notify_all()


def _block_key(number: int) -> str:
    return f"block/{number:020d}"
