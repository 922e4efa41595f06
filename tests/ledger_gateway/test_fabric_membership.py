"""MSPs and policies as other people's networks have them."""

from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import utils
from cryptography.hazmat.primitives.serialization import Encoding
from fabric_protos.common import configtx_pb2
from fabric_protos.msp import msp_config_pb2

from fedwitness.ledger_gateway.fabric.messages import packed
from fedwitness.ledger_gateway.fabric.msp import MspSigner
from fedwitness.ledger_gateway.fabric.verification.membership import Membership
from fedwitness.ledger_gateway.fabric.verification.policies import Policies
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.network.authority import Authority
from fedwitness.network.fabric.channel import signed_by_any

UNITS = {f"{role}_ou_identifier": {"organizational_unit_identifier": role} for role in ("client", "peer")}


@pytest.fixture
def authority(tmp_path):
    return Authority.create("org", tmp_path / "ca.pem")


@pytest.fixture
def enrol(authority, tmp_path):
    def enrol(name, unit):
        signer = authority.enrol(name, tmp_path / f"{name}.pem", unit=unit)
        return MspSigner("org", signer.identity.certificate, signer.key)

    return enrol


def membership(authority, **more):
    msp = msp_config_pb2.FabricMSPConfig(
        **{"name": "org", "root_certs": [authority.pem], "fabric_node_ous": {"enable": True, **UNITS}} | more
    )
    return Membership([msp_config_pb2.MSPConfig(config=packed(msp))])


def test_roles_come_from_units_or_the_list_of_admins(authority, enrol, foreigner):
    peer, plain = enrol("peer", "peer"), enrol("plain", None)
    assert membership(authority).member(peer.creator).roles == {"MEMBER", "PEER"}
    assert membership(authority).member(plain.creator) is None
    listed = membership(authority, fabric_node_ous={}, admins=[plain.certificate.public_bytes(Encoding.PEM)])
    assert listed.member(plain.creator).roles == {"MEMBER", "ADMIN"}
    for certificate in foreigner.identity.certificate, authority.certificate:
        assert listed.member(MspSigner("org", certificate, None).creator) is None


def test_a_revoked_certificate_is_no_member(authority, enrol, tmp_path):
    revoked, other, now = enrol("revoked", "peer"), enrol("other", "peer"), datetime.now(UTC)
    entry = x509.RevokedCertificateBuilder(revoked.certificate.serial_number, now).build()
    builder = x509.CertificateRevocationListBuilder(authority.certificate.subject, now, now, [], [entry])
    builder = builder.add_extension(
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.certificate.public_key()), False
    )
    crl = builder.sign(Signer(tmp_path / "ca.pem").key, hashes.SHA256()).public_bytes(Encoding.PEM)
    members = membership(authority, revocation_list=[crl])
    assert members.member(revoked.creator) is None and members.member(other.creator)


def test_only_the_low_signature_counts(authority, enrol):
    peer = enrol("peer", "peer")
    for _ in range(20):
        r, s = utils.decode_dss_signature(signature := peer.sign(b"text"))
        high = utils.encode_dss_signature(r, peer.key.curve.group_order - s)
        assert membership(authority).signers([(peer.creator, b"text", signature)])
        assert not membership(authority).signers([(peer.creator, b"text", high)])


def test_a_signer_fills_one_place_of_a_policy(authority, enrol):
    members = membership(authority)
    peer, client = enrol("peer", "peer"), enrol("client", "client")
    both = signed_by_any([("org", "PEER"), ("org", "MEMBER")])
    both.rule.n_out_of.n = 2

    def is_met(*signers):
        signed = members.signers([(signer.creator, b"text", signer.sign(b"text")) for signer in signers])
        return Policies(configtx_pb2.ConfigGroup(), members).signature(both, signed)

    assert is_met(client, peer) and not is_met(peer, peer) and not is_met(client, enrol("another", "client"))
