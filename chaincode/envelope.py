"""A record with its signature, and the check that everyone who reads one makes."""

import base64
import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import rfc8785
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import Field

from . import records
from .refusal import Refusal, parse

Envelope = dict[str, Any]

TRANSACTIONS: dict[str, type[records.Record]] = {
    "taskCreate": records.Task,
    "nodeAdmit": records.Admission,
    "nodeRemove": records.Removal,
    "nodeJoin": records.Join,
    "metadataPublish": records.LocalModel,
    "roundDecline": records.Decline,
    "taskFinish": records.Finish,
}


@dataclass(frozen=True)
class Identity:
    """The public half of a node: what its certificate says."""

    node_id: str
    public_key: str
    certificate: x509.Certificate
    der: bytes

    @property
    def unit(self) -> str | None:
        """For a deployed node, the role that it was admitted in."""
        units = self.certificate.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATIONAL_UNIT_NAME)
        return str(units[0].value) if units else None

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        key = self.certificate.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        try:
            key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return False
        return True


@lru_cache(maxsize=4096)
def read_identity(der: bytes) -> Identity:
    try:
        certificate = x509.load_der_x509_certificate(der)
        key = certificate.public_key()
        (name,) = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    except (ValueError, TypeError, KeyError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise Refusal("malformed", "the certificate is not X.509 with one common name") from None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise Refusal("malformed", "the certificate's key is not on the curve P-256")
    point = key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    return Identity(str(name.value), point.hex(), certificate, der)


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise Refusal("malformed", "a certificate or signature is not base64") from None


def signed_bytes(ledger_id: str, method: str, fields: dict[str, Any]) -> bytes:
    try:
        return rfc8785.dumps({"ledger_id": ledger_id, "method": method, "fields": fields})
    except rfc8785.CanonicalizationError as error:
        raise Refusal("malformed", f"the fields have no canonical JSON: {error}") from None


@dataclass(frozen=True)
class Transaction:
    """A well-formed record whose signature holds. Whether the signer had the right is the contract's call."""

    tx_id: str
    record: records.Record
    signer: Identity
    envelope: Envelope


class _Envelope(records.Strict):
    ledger_id: records.Text
    method: records.Name
    fields: dict[str, Any]
    certificate: Annotated[str, Field(max_length=8192)]
    signature: records.Text


def open_envelope(envelope: Any, ledger_id: str) -> Transaction:
    outer = parse(_Envelope, envelope)
    if outer.ledger_id != ledger_id:
        raise Refusal("wrong-ledger", "the record was signed for another ledger")
    if outer.method not in TRANSACTIONS:
        raise Refusal("malformed", f"{outer.method} is not a transaction")
    is_global = outer.method == "metadataPublish" and outer.fields.get("role") == "global"
    record = parse(records.GlobalModel if is_global else TRANSACTIONS[outer.method], outer.fields)
    signer = read_identity(from_base64(outer.certificate))
    message = signed_bytes(ledger_id, outer.method, outer.fields)
    if not signer.has_signed(message, from_base64(outer.signature)):
        raise Refusal("bad-signature", f"the signature on the record of {record.node_id} does not hold")
    if signer.node_id != record.node_id:
        raise Refusal("wrong-signer", f"{signer.node_id!r} signed a record in the name of {record.node_id}")
    return Transaction(hashlib.sha256(message).hexdigest(), record, signer, envelope)
