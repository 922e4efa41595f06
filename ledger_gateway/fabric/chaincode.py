"""Runs the contract as Fabric chaincode."""

import json
from http import HTTPStatus

from fedwitness.chaincode import contract, queries
from fedwitness.chaincode.envelope import read_identity
from fedwitness.chaincode.records import AddressChange, Join
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.state import TaskState

from .calls import COLLECTION, INFO, RECORDS_VERSION, ledger_id_of, read_json, read_transaction
from .shim import Call, Reply


class _State:
    """The contract's `State` on one chaincode call, with its reads cached."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._read: dict[str, bytes | None] = {}
        self.put = call.put
        self.scan = call.scan

    def get(self, key: str) -> bytes | None:
        if key not in self._read:  # Each read is a round trip to the peer.
            self._read[key] = self._call.get(key)
        return self._read[key]

    def prefetch(self, keys: list[str]) -> None:
        self._read.update(zip(keys, self._call.get_many(keys), strict=True))

    def get_private(self, key: str) -> bytes | None:
        return self._call.get(key, COLLECTION)

    def put_private(self, key: str, value: bytes) -> None:
        self._call.put(key, value, COLLECTION)


def invoke(call: Call) -> Reply:
    """Answer one call from a peer: `ledgerInfo`, a query or a transaction. A refusal has the status 400."""
    method = call.arguments[0].decode("latin-1") if call.arguments else ""
    try:
        if method == "ledgerInfo":
            return Reply(HTTPStatus.OK, b"%d" % RECORDS_VERSION if call.arguments[1:] == [b"records"] else INFO)
        return _query(call, method) if method in queries.QUERIES else _transact(call, method)
    except Refusal as refusal:
        return Reply(HTTPStatus.BAD_REQUEST, message=f"{refusal.reason}: {refusal}")


def _transact(call: Call, method: str) -> Reply:
    transaction = read_transaction(call.arguments, ledger_id_of(call.channel, call.chaincode))
    private = read_json(call.transient["private"]) if "private" in call.transient else None
    state, record = _State(call), transaction.record
    if not contract.submit(state, transaction, private):
        return Reply(HTTPStatus.OK)
    if isinstance(record, Join | AddressChange):
        TaskState(state, record.task_id).put("organisation", record.node_id, value=call.caller_msp_id)
    return Reply(HTTPStatus.OK, event=(method, b"%s %s" % (transaction.tx_id.encode(), call.arguments[1])))


def _query(call: Call, method: str) -> Reply:
    if len(call.arguments) != 3:
        raise Refusal("malformed", "a query's arguments are its method, its parameters and a certificate")
    state, params, node = _State(call), read_json(call.arguments[1]), read_identity(call.arguments[2])
    answer = queries.evaluate(state, method, params, node)
    # A certificate is public, so anyone could name it. Only the node's own organisation is believed.
    if (
        method == "dataGet"
        and TaskState(state, params["task_id"]).get("organisation", node.node_id) != call.caller_msp_id
    ):
        raise Refusal("no-right", f"{node.node_id} did not join through {call.caller_msp_id}")
    return Reply(HTTPStatus.OK, json.dumps(answer, separators=(",", ":")).encode())
