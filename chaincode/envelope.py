"""Parses an envelope (a record with its signer's certificate and signature) and verifies the signature."""

import base64
import hashlib
from typing import Annotated, Any

import rfc8785
from pydantic import Field

from .fields import Name, Strict, Text
from .identity import Identity, read_identity
from .refusal import Refusal, parse
from .transactions import RECORD_TYPES
from .transactions.base import Envelope, Transaction

__all__ = [
    "TRANSACTIONS",
    "Envelope",
    "Identity",
    "Transaction",
    "from_base64",
    "open_envelope",
    "read_identity",
    "signed_bytes",
    "to_base64",
]

#: Each method that writes, with the types of record that it carries.
TRANSACTIONS = {kind.method: [other for other in RECORD_TYPES if other.method == kind.method] for kind in RECORD_TYPES}


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise Refusal("malformed", "a certificate or signature is not base64") from None


def signed_bytes(ledger_id: str, method: str, fields: dict[str, Any]) -> bytes:
    """Return the bytes that a record's signature covers. Their SHA-256 is the transaction's id."""
    try:
        return rfc8785.dumps({"ledger_id": ledger_id, "method": method, "fields": fields})
    except rfc8785.CanonicalizationError as error:
        raise Refusal("malformed", f"the fields have no canonical JSON: {error}") from None


class _Envelope(Strict):
    ledger_id: Text
    method: Name
    fields: dict[str, Any]
    certificate: Annotated[str, Field(max_length=8192)]
    signature: Text


def open_envelope(envelope: Any, ledger_id: str) -> Transaction:
    """Parse an envelope and verify its signature. Raises `Refusal` if it is malformed or wrongly signed."""
    outer = parse(_Envelope, envelope)
    if outer.ledger_id != ledger_id:
        raise Refusal("wrong-ledger", "the record was signed for another ledger")
    if outer.method not in TRANSACTIONS:
        raise Refusal("malformed", f"{outer.method} is not a transaction")
    (record_type,) = (kind for kind in TRANSACTIONS[outer.method] if kind.matches(outer.fields))
    record = parse(record_type.schema, outer.fields)
    signer = read_identity(from_base64(outer.certificate))
    message = signed_bytes(ledger_id, outer.method, outer.fields)
    if not signer.has_signed(message, from_base64(outer.signature)):
        raise Refusal("bad-signature", f"the signature on the record of {record.node_id} does not hold")
    if signer.node_id != record.node_id:
        raise Refusal("wrong-signer", f"{signer.node_id!r} signed a record in the name of {record.node_id}")
    return Transaction(hashlib.sha256(message).hexdigest(), record, signer, envelope)
