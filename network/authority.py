"""An organisation's certificate authority."""

import ipaddress
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import AttributeOID, ExtendedKeyUsageOID, NameOID

from fedwitness.ledger_gateway.identity import Signer

LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)
_PEM = serialization.Encoding.PEM


class Authority:
    """Issues an organisation's certificates. Keys come from the operating system, never from the public seed."""

    def __init__(self, path: Path) -> None:
        self._own = Signer(path)
        self.certificate = self._own.identity.certificate
        self.organisation = self._own.node_id.removeprefix("ca.")

    @classmethod
    def create(cls, organisation: str, path: Path) -> "Authority":
        """Create a new authority, and write its key and self-signed certificate to `path`."""
        key, name = ec.generate_private_key(ec.SECP256R1()), _subject(organisation, f"ca.{organisation}")
        _write_pem(
            path, key, _unsigned(name, name, key.public_key(), key, is_authority=True).sign(key, hashes.SHA256())
        )
        return cls(path)

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    def enrol(self, node_id: str, path: Path, *, unit: str | None = None, host: str | None = None) -> Signer:
        """Create a node's key and certificate in `path`.

        Fabric's peers accept only one with a `unit`. A `host` is for TLS that checks host names.
        """
        key = ec.generate_private_key(ec.SECP256R1())
        _write_pem(path, key, self.certify(key.public_key(), node_id, unit, host))
        return Signer(path)

    def certify(
        self, key: ec.EllipticCurvePublicKey, node_id: str, unit: str | None, host: str | None = None
    ) -> x509.Certificate:
        """Issue a certificate for a node's public key."""
        subject = _subject(self.organisation, node_id, unit)
        certificate = _unsigned(subject, self.certificate.subject, key, self._own.key, is_authority=False)
        if host:
            certificate = certificate.add_extension(x509.SubjectAlternativeName([_host_name(host)]), False)
        return certificate.sign(self._own.key, hashes.SHA256())


def signing_request(key: ec.EllipticCurvePrivateKey, node_id: str, unit: str, challenge: str | None = None) -> bytes:
    """Return a certificate signing request, in PEM. `challenge` is what shows the authority that it may grant it."""
    request = x509.CertificateSigningRequestBuilder().subject_name(_subject("", node_id, unit))
    if challenge:
        request = request.add_attribute(AttributeOID.CHALLENGE_PASSWORD, challenge.encode())
    return request.sign(key, hashes.SHA256()).public_bytes(_PEM)


def write_secret(path: Path, content: bytes) -> None:
    """Create a file that only its owner can read. It must not exist yet."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def pem_halves(signer: Signer) -> tuple[bytes, bytes]:
    """Return the key and the certificate as separate PEM texts, for programs that want them apart."""
    return key_pem(signer.key), signer.identity.certificate.public_bytes(_PEM)


def _write_pem(path: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
    write_secret(path, key_pem(key) + certificate.public_bytes(_PEM))


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _subject(organisation: str, common_name: str, unit: str | None = None) -> x509.Name:
    parts = {
        NameOID.ORGANIZATION_NAME: organisation,
        NameOID.ORGANIZATIONAL_UNIT_NAME: unit,
        NameOID.COMMON_NAME: common_name,
    }
    return x509.Name(x509.NameAttribute(kind, value) for kind, value in parts.items() if value)


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _unsigned(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    issuer_key: ec.EllipticCurvePrivateKey,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(purposes, critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
    )
