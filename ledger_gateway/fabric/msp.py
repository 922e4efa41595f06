"""The identity with which an organisation signs its Fabric messages."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from fabric_protos.msp import identities_pb2


class BadMsp(Exception):
    """An MSP folder lacks a usable certificate or key."""


@dataclass(frozen=True)
class MspSigner:
    """Signs Fabric messages as one identity of an organisation's MSP."""

    msp_id: str
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def from_folder(cls, folder: Path, msp_id: str) -> "MspSigner":
        """Load an MSP folder as cryptogen or Fabric CA writes it. Of several keys, take the certificate's own."""
        certificates, keys = (sorted((folder / name).glob("[!.]*")) for name in ("signcerts", "keystore"))
        if len(certificates) != 1 or not keys:
            raise BadMsp(f"{folder} must hold one certificate in signcerts/ and its key in keystore/")
        path = certificates[0]
        try:
            certificate = x509.load_pem_x509_certificate(path.read_bytes())
            for path in keys:
                key = serialization.load_pem_private_key(path.read_bytes(), None)
                if isinstance(key, ec.EllipticCurvePrivateKey) and key.public_key() == certificate.public_key():
                    return cls(msp_id, certificate, key)
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
            raise BadMsp(f"cannot read {path} as an unencrypted PEM file") from None
        raise BadMsp(f"{folder / 'keystore'} holds no ECDSA key for {certificates[0].name}")

    @cached_property
    def creator(self) -> bytes:
        """The serialised identity that Fabric puts in a signature header."""
        pem = self.certificate.public_bytes(serialization.Encoding.PEM)
        return bytes(identities_pb2.SerializedIdentity(mspid=self.msp_id, id_bytes=pem).SerializeToString())

    def sign(self, message: bytes) -> bytes:
        r, s = utils.decode_dss_signature(self.key.sign(message, ec.ECDSA(hashes.SHA256())))
        # Of the two values of s that hold, Fabric accepts only the lower.
        return utils.encode_dss_signature(r, min(s, self.key.curve.group_order - s))
