"""Resolves a signer to a member of a channel: its organisation and its roles."""

from dataclasses import dataclass
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, utils
from fabric_protos.msp import identities_pb2, msp_config_pb2
from google.protobuf.message import DecodeError

from ...ledger import CannotOpenLedger
from ..messages import Message
from .certificates import Authorities, load_certificates

_ROLES = ("client", "peer", "admin", "orderer")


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

    def __init__(self, msp_configs: list[Message], allows_ed25519: bool = False) -> None:
        self._key_types = (ec.EllipticCurvePublicKey, *([ed25519.Ed25519PublicKey] if allows_ed25519 else []))
        x509_configs = [config.config for config in msp_configs if config.type == 0]
        self._has_other_kinds = len(x509_configs) < len(msp_configs)
        self._msps = {msp.name: msp for msp in map(msp_config_pb2.FabricMSPConfig.FromString, x509_configs)}
        self.member = lru_cache(maxsize=1024)(self._read_member)

    def signers(self, signatures: list[tuple[bytes, bytes, bytes]]) -> list[Member]:
        """Verify each (identity, message, signature), and return the members that signed, each once."""
        found = (m for who, *signed in signatures if (m := self.member(who)) and m.has_signed(*signed))
        # By content, since anyone can turn a certificate's own signature into a second valid one.
        return list({(m.msp_id, m.certificate.tbs_certificate_bytes): m for m in found}.values())

    def _read_member(self, serialized: bytes) -> Member | None:
        try:
            identity = identities_pb2.SerializedIdentity.FromString(serialized)
            if identity.mspid in self._msps:
                certificate = x509.load_pem_x509_certificate(identity.id_bytes)
                has_known_key = isinstance(certificate.public_key(), self._key_types)
                return _accepted(self._msps[identity.mspid], certificate) if has_known_key else None
        except (DecodeError, ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
            return None
        if self._has_other_kinds:
            raise CannotOpenLedger("a signer may be of an Idemix organisation, which cannot be verified here")
        return None


def _accepted(msp: Message, certificate: x509.Certificate) -> Member | None:
    issuer = Authorities(msp.root_certs, msp.intermediate_certs, msp.revocation_list).issuer_of(certificate)
    if issuer is None:
        return None
    units = [str(n.value) for n in certificate.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATIONAL_UNIT_NAME)]
    required = msp.organizational_unit_identifiers
    if required and not any(u.organizational_unit_identifier in units and _is_for(u, issuer) for u in required):
        return None
    roles = {"MEMBER"}
    if by_unit := _roles_by_unit(msp.fabric_node_ous):
        held = [by_unit[unit] for unit in units if unit in by_unit]
        if len(held) != 1 or not _is_for(held[0][1], issuer):
            return None
        roles.add(held[0][0])
    if _is_among(certificate, msp.admins):
        roles.add("ADMIN")
    return Member(msp.name, certificate, frozenset(roles), frozenset(units))


def _roles_by_unit(node_ous: Message) -> dict[str, tuple[str, Message]]:
    """Map each organisational unit's name to its role and settings. Empty if the MSP does not use node OUs."""
    named = (role for role in _ROLES if node_ous.enable and node_ous.HasField(f"{role}_ou_identifier"))
    units = {role.upper(): getattr(node_ous, f"{role}_ou_identifier") for role in named}
    return {unit.organizational_unit_identifier: (role, unit) for role, unit in units.items()}


def _is_for(unit: Message, issuer: x509.Certificate) -> bool:
    """Whether a unit counts in the certificates of `issuer`. One that names an authority counts only in its own."""
    return not unit.certificate or _is_among(issuer, [unit.certificate])


def _is_among(certificate: x509.Certificate, pems: list[bytes]) -> bool:
    return any(one.tbs_certificate_bytes == certificate.tbs_certificate_bytes for one in load_certificates(pems))
