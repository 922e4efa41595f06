"""The format of calls to the contract on Fabric. A channel's blocks keep it for good, so it has a version.

A transaction's arguments are its method and its envelope. Its event is its id, a space and its envelope.
A query's arguments are its method, its parameters and the certificate of the node that asks.
"""

from typing import Any

import pydantic_core

from fedwitness.chaincode.envelope import Transaction, open_envelope
from fedwitness.chaincode.refusal import Refusal

FORMAT = 1
INFO = b"fedwitness %d" % FORMAT
# Raised whenever a record gains a field or a value, which an older chaincode would refuse as malformed.
RECORDS_VERSION = 5
COLLECTION = "addresses"


def ledger_id_of(channel: str, chaincode: str) -> str:
    """Return the ledger id that records are signed for. The two names are all that a chaincode knows of its ledger."""
    return f"fabric/{channel}/{chaincode}"


def read_json(argument: bytes) -> Any:
    try:
        return pydantic_core.from_json(argument, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal("malformed", f"an argument is not JSON: {error}") from None


def read_transaction(arguments: list[bytes], ledger_id: str) -> Transaction:
    """Parse and verify the transaction in a chaincode call's arguments."""
    if len(arguments) != 2:
        raise Refusal("malformed", "a transaction's arguments are its method and its envelope")
    transaction = open_envelope(read_json(arguments[1]), ledger_id)
    if transaction.envelope["method"].encode() != arguments[0]:
        raise Refusal("malformed", "the envelope was signed for another method")
    return transaction


def read_event(payload: bytes, ledger_id: str) -> Transaction:
    """Parse and verify the transaction in a chaincode event's payload."""
    return open_envelope(read_json(payload.partition(b" ")[2]), ledger_id)
