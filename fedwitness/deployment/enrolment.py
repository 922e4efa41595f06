"""Reads the two files that travel between a silo and the task's owner. Neither holds a secret."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import AttributeOID, NameOID
from pydantic import BaseModel, ValidationError

from fedwitness.chaincode.envelope import Identity, from_base64, read_identity
from fedwitness.chaincode.identity import fingerprint as fingerprint
from fedwitness.chaincode.records import NAME_PATTERN, Consent, Name, PublicKey, Text
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.identity import TrustRoots, has_issued, out_of_date

from ..errors import InputError

MAX_BYTES = 2**16
ROLES = ("client", "gateway")


def point_of(key: ec.EllipticCurvePublicKey) -> str:
    """Return a public key as records name it."""
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint).hex()


@dataclass(frozen=True)
class Request:
    """NAME.request: a certificate signing request in PEM, with the role as its unit.

    Its challenge password, if it has one, is the `consent` of the key that it is to replace, as JSON.
    """

    name: str
    role: str
    key: ec.EllipticCurvePublicKey
    consent: Consent | None = None

    @classmethod
    def read(cls, path: Path) -> "Request":
        """Read and verify a request. Raises `InputError`."""
        try:
            request = x509.load_pem_x509_csr(_text_of(path).encode())
            (name,), (role,) = map(
                request.subject.get_attributes_for_oid, (NameOID.COMMON_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME)
            )
            key, is_signed = request.public_key(), request.is_signature_valid
            challenges = (one.value for one in request.attributes if one.oid == AttributeOID.CHALLENGE_PASSWORD)
            consent = next(map(Consent.model_validate_json, challenges), None)
        except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
            raise InputError(f"{path} is not a request that a silo wrote, or is not whole") from None
        if not (is_signed and isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
            raise InputError(f"{path} is not signed with the P-256 key that it names")
        if role.value not in ROLES or not re.fullmatch(NAME_PATTERN, str(name.value)):
            raise InputError(f"{path} asks for the role {role.value!r:.70} as {name.value!r:.70}, which cannot be")
        return cls(str(name.value), str(role.value), key, consent)

    @property
    def public_key(self) -> str:
        return point_of(self.key)


class Admission(BaseModel, frozen=True):
    """NAME.admission: the silo's certificate, and all that it must know to trust the others. Certificates are DER."""

    format: Literal[1] = 1
    task_id: Name
    certificate: str
    authority: str
    server_key: PublicKey
    server_address: Text

    @classmethod
    def read(cls, path: Path) -> "Admission":
        """Read and verify an admission. Raises `InputError`."""
        try:
            admission = cls.model_validate_json(_text_of(path))
            if has_issued(admission.roots.certificates[0], admission.identity.certificate):
                return admission
        except (ValidationError, Refusal):
            pass
        raise InputError(
            f"{path} is not an admission in format 1 as `fedwitness silo admit` writes it, or is not whole"
        )

    @property
    def identity(self) -> Identity:
        return read_identity(from_base64(self.certificate))

    @cached_property
    def roots(self) -> TrustRoots:
        return TrustRoots([read_identity(from_base64(self.authority)).certificate])

    @property
    def owner(self) -> str:
        """The owner's fingerprint."""
        return fingerprint(read_identity(from_base64(self.authority)).public_key, self.server_key)


def require_in_date(*certificates: x509.Certificate) -> None:
    """Raise `InputError` unless the certificates are valid by this host's clock.

    Otherwise a role could reach nobody, and a gateway would date its blocks outside its certificate.
    """
    for certificate in certificates:
        if problem := out_of_date(certificate, datetime.now(UTC)):
            raise InputError(f"{problem}.")


def _text_of(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_BYTES)
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8. Send the file as it was written.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
