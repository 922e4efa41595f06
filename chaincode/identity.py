"""A node's public identity, read from its certificate."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from .refusal import Refusal


@dataclass(frozen=True)
class Identity:
    """A node's id and public key, as its certificate states them."""

    node_id: str
    public_key: str
    certificate: x509.Certificate
    der: bytes

    @property
    def unit(self) -> str | None:
        """The certificate's organisational unit: for a deployed node, the role that it was admitted in."""
        units = self.certificate.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATIONAL_UNIT_NAME)
        return str(units[0].value) if units else None

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        key = self.certificate.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        return _verifies(key, message, signature)


def fingerprint(*public_keys: str) -> str:
    """Return a digest of the keys that is short enough to read out on the telephone."""
    digest = hashlib.sha256(" ".join(public_keys).encode()).hexdigest()
    return "-".join(digest[start : start + 4] for start in range(0, 32, 4))


def has_signed(public_key: str, message: bytes, signature: bytes) -> bool:
    """Whether this key, a compressed point in hex, has signed the message."""
    try:
        key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), bytes.fromhex(public_key))
    except ValueError:
        return False
    return _verifies(key, message, signature)


def _verifies(key: ec.EllipticCurvePublicKey, message: bytes, signature: bytes) -> bool:
    try:
        key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


@lru_cache(maxsize=4096)
def read_identity(der: bytes) -> Identity:
    """Parse a DER certificate. Whether a trusted authority issued it is not checked here."""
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
