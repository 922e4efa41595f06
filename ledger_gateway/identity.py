"""Signs with a node's key, and checks certificates against the trusted authorities. An audit needs no key."""

import hmac
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from fedwitness.chaincode.envelope import Envelope, Identity, read_identity, signed_bytes, to_base64
from fedwitness.chaincode.refusal import Refusal

_TIME = "%Y-%m-%d %H:%M %Z"


class Signer:
    """Signs as one node, with the P-256 key and certificate in a PEM file. The same pair serves records and TLS."""

    def __init__(self, path: Path) -> None:
        self.path = path
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        self.identity = read_identity(certificate.public_bytes(Encoding.DER))
        self.node_id = self.identity.node_id

    @cached_property
    def key(self) -> ec.EllipticCurvePrivateKey:
        key = load_pem_private_key(self.path.read_bytes(), password=None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError(f"{self.path} does not hold an elliptic-curve key")
        if key.public_key() != self.identity.certificate.public_key():
            raise ValueError(f"the key in {self.path} is not the one that its certificate names")
        return key

    def sign(self, message: bytes) -> bytes:
        return self.key.sign(message, ec.ECDSA(hashes.SHA256()))

    def secret(self, purpose: str) -> str:
        """Derive 32 bytes, in hex, from the private key and `purpose`. They are the same on each call."""
        return hmac.new(self.key.private_numbers().private_value.to_bytes(32), purpose.encode(), "sha256").hexdigest()

    def seal(self, ledger_id: str, method: str, fields: dict[str, Any]) -> Envelope:
        """Sign a record's fields for one ledger and method, and return the envelope."""
        return {
            "ledger_id": ledger_id,
            "method": method,
            "fields": fields,
            "certificate": to_base64(self.identity.der),
            "signature": to_base64(self.sign(signed_bytes(ledger_id, method, fields))),
        }


class TrustRoots:
    """The certificate authorities of the consortium's organisations, and no others."""

    def __init__(self, certificates: Iterable[x509.Certificate]) -> None:
        self.certificates = tuple(certificates)

    @cached_property
    def der(self) -> list[bytes]:
        return [certificate.public_bytes(Encoding.DER) for certificate in self.certificates]

    def require_issued(self, identity: Identity, when: datetime) -> None:
        """Raise `Refusal` unless one of the authorities issued this certificate, and it is valid at `when`."""
        certificate = identity.certificate
        if not any(has_issued(root, certificate) for root in self.certificates):
            raise Refusal("untrusted-certificate", f"no organisation issued the certificate of {identity.node_id!r}")
        if problem := out_of_date(certificate, when, "the gateway's clock"):
            raise Refusal("untrusted-certificate", problem)


def out_of_date(certificate: x509.Certificate, when: datetime, clock: str = "this host's clock") -> str | None:
    """Explain why a certificate is not valid at `when`, or return None if it is. `clock` names the clock to check."""
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if first <= when <= last:
        return None
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    whose = f"the certificate of {names[0].value if names else ''!r:.70}"
    says = f"{clock} says {when:{_TIME}}"
    if when < first:
        return f"{whose} is not valid before {first:{_TIME}}, but {says}. It is behind, or the issuer's clock was ahead"
    return f"{whose} has expired: it was valid until {last:{_TIME}}, and {says}. Check that clock"


@lru_cache(maxsize=16_384)
def has_issued(root: x509.Certificate, certificate: x509.Certificate) -> bool:
    """Whether `root` signed `certificate` directly."""
    try:
        certificate.verify_directly_issued_by(root)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True
