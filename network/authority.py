"""An organisation's certificate authority."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedwitness.ledger_gateway.identity import Signer

LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)


class Authority:
    """Its keys come from the operating system, never from a scenario's seed, which is public."""

    def __init__(self, organisation: str, folder: Path) -> None:
        self.organisation = organisation
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = self._subject(f"ca.{organisation}")
        self.certificate = self._certify(self._name, self._key.public_key(), is_authority=True)
        folder.mkdir(mode=0o700, parents=True)
        _write_pem(folder / f"ca.{organisation}.pem", self._key, self.certificate)

    def enrol(self, node_id: str) -> Signer:
        key = ec.generate_private_key(ec.SECP256R1())
        path = self._folder / f"{node_id}.pem"
        _write_pem(path, key, self._certify(self._subject(node_id), key.public_key(), is_authority=False))
        return Signer(path)

    def _subject(self, common_name: str) -> x509.Name:
        return x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, self.organisation),
                x509.NameAttribute(NameOID.COMMON_NAME, common_name),
            ]
        )

    def _certify(
        self, subject: x509.Name, key: ec.EllipticCurvePublicKey, *, is_authority: bool
    ) -> x509.Certificate:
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
            .issuer_name(self._name)
            .public_key(key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + LIFETIME)
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(purposes, critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
        )


def _write_pem(path: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
    pem = serialization.Encoding.PEM
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.write(certificate.public_bytes(pem))
