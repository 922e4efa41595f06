"""Who a signer is to a channel: of which organisation, and in which roles."""

from dataclasses import dataclass
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, utils
from fabric_protos.msp import identities_pb2, msp_config_pb2
from google.protobuf.message import DecodeError

from ...identity import has_issued
from ...ledger import CannotOpenLedger
from ..messages import Message

_MAX_CHAIN = 8


@dataclass(frozen=True)
class Member:
    """An identity that its organisation's MSP accepts. `roles` are named as in Fabric's MSPRole."""

    msp_id: str
    certificate: x509.Certificate
    roles: frozenset[str]
    units: frozenset[str]

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        key = self.certificate.public_key()
        try:
            if isinstance(key, ed25519.Ed25519PublicKey):
                key.verify(signature, message)
                return True
            if isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
                return utils.decode_dss_signature(signature)[1] <= key.curve.group_order // 2
        except InvalidSignature:
            pass
        return False


class Membership:
    """The organisations of one configuration. As in Fabric's own validation, expiry plays no part."""

    def __init__(self, msp_configs: list[Message]) -> None:
        x509_configs = [config.config for config in msp_configs if config.type == 0]
        self._has_other_kinds = len(x509_configs) < len(msp_configs)
        self._msps = {msp.name: msp for msp in map(msp_config_pb2.FabricMSPConfig.FromString, x509_configs)}
        self.member = lru_cache(maxsize=1024)(self._read_member)

    def signers(self, signatures: list[tuple[bytes, bytes, bytes]]) -> list[Member]:
        """Of (identity, message, signature), the members whose signature holds, each once."""
        found = (m for who, *signed in signatures if (m := self.member(who)) and m.has_signed(*signed))
        # By content, since anyone can turn a certificate's own signature into a second valid one.
        return list({(m.msp_id, m.certificate.tbs_certificate_bytes): m for m in found}.values())

    def _read_member(self, serialized: bytes) -> Member | None:
        try:
            identity = identities_pb2.SerializedIdentity.FromString(serialized)
            if identity.mspid in self._msps:
                return _accepted(self._msps[identity.mspid], x509.load_pem_x509_certificate(identity.id_bytes))
        except (DecodeError, ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
            return None
        if self._has_other_kinds:
            raise CannotOpenLedger("a signer may be of an Idemix organisation, which cannot be verified here")
        return None


def _accepted(msp: Message, certificate: x509.Certificate) -> Member | None:
    if _is_authority(certificate) or not _chains_to_a_root(msp, certificate):
        return None
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATIONAL_UNIT_NAME)
    units = frozenset(str(name.value) for name in names)
    required = {unit.organizational_unit_identifier for unit in msp.organizational_unit_identifiers}
    if required and not required & units:
        return None
    roles = set()
    if msp.fabric_node_ous.enable:
        for role in "client", "peer", "admin", "orderer":
            unit = getattr(msp.fabric_node_ous, f"{role}_ou_identifier")
            issuers = _certificates([unit.certificate] if unit.certificate else [])
            if unit.organizational_unit_identifier in units and all(has_issued(i, certificate) for i in issuers):
                roles.add(role.upper())
        if len(roles) != 1:
            return None
    if any(admin.tbs_certificate_bytes == certificate.tbs_certificate_bytes for admin in _certificates(msp.admins)):
        roles.add("ADMIN")
    return Member(msp.name, certificate, frozenset({"MEMBER", *roles}), units)


def _chains_to_a_root(msp: Message, certificate: x509.Certificate) -> bool:
    roots, intermediates = _certificates(msp.root_certs), _certificates(msp.intermediate_certs)
    revocations = [x509.load_pem_x509_crl(pem) for pem in msp.revocation_list]
    for _ in range(_MAX_CHAIN):
        issuer = next((ca for ca in roots + intermediates if has_issued(ca, certificate)), None)
        if issuer is None or any(_revokes(crl, issuer, certificate) for crl in revocations):
            return False
        if issuer in roots:
            return True
        certificate = issuer
    return False


def _revokes(crl: x509.CertificateRevocationList, issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    key = issuer.public_key()
    is_listed = crl.get_revoked_certificate_by_serial_number(certificate.serial_number) is not None
    return is_listed and crl.is_signature_valid(key)  # type: ignore[arg-type]


def _is_authority(certificate: x509.Certificate) -> bool:
    return any(isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in certificate.extensions)


def _certificates(pems: list[bytes]) -> list[x509.Certificate]:
    return [x509.load_pem_x509_certificate(pem) for pem in pems]
