"""The audit accepts exactly the identities that a real peer accepts."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from fabric_protos.msp import msp_config_pb2

from fedwitness.ledger_gateway.fabric.messages import packed
from fedwitness.ledger_gateway.fabric.msp import MspSigner
from fedwitness.ledger_gateway.fabric.peer import FabricError, Peer
from fedwitness.ledger_gateway.fabric.verification.membership import Membership
from fedwitness.network.fabric.channel import signed_by_any
from tests.support.fabric import running_network

NOW, DAY = datetime.now(UTC), timedelta(days=1)


def issue(issuer, name="node", units=("client",), days=(-1, 9), key=None, critical=(), is_ca=False, depth=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    parts = [(NameOID.COMMON_NAME, name), *((NameOID.ORGANIZATIONAL_UNIT_NAME, unit) for unit in units)]
    subject = x509.Name(x509.NameAttribute(*part) for part in parts)
    extensions = [x509.Extension(e.oid, True, e) for e in (x509.BasicConstraints(is_ca, depth), *critical)]
    builder = x509.CertificateBuilder(
        issuer.certificate.subject if issuer else subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        *(NOW + day * DAY for day in days),
        extensions,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    certificate = builder.sign(issuer.key if issuer else key, hashes.SHA256())
    return SimpleNamespace(key=key, certificate=certificate, pem=certificate.public_bytes(Encoding.PEM))


def authority(name, parent=None, days=(-5, 20), **more):
    return issue(parent, name, (), days, is_ca=True, **more)


def revocation(issuer, revoked, naming):
    entry = x509.RevokedCertificateBuilder(revoked.certificate.serial_number, NOW).build()
    builder = x509.CertificateRevocationListBuilder(issuer.certificate.subject, NOW, NOW + DAY, [], [entry])
    if naming:
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(naming.key.public_key()), False
        )
    return builder.sign(issuer.key, hashes.SHA256()).public_bytes(Encoding.PEM)


def purposes(*oids):
    return [x509.ExtendedKeyUsage(oids)]


ROOT, LONE, SHALLOW = authority("root"), authority("lone"), authority("shallow", depth=0)
MIDDLE = authority("middle", ROOT)
LOWEST, TOO_DEEP = authority("lowest", MIDDLE), authority("deep", SHALLOW)
REVOKED, MISFILED = issue(LONE), issue(LONE)


def unit(name, issuer=None):
    return {"organizational_unit_identifier": name, "certificate": issuer.pem if issuer else b""}


def msp(name, **more):
    settings = {
        "name": name,
        "root_certs": [one.pem for one in (ROOT, LONE, LONE, SHALLOW)],
        "intermediate_certs": [one.pem for one in (MIDDLE, LOWEST, TOO_DEEP)],
        "fabric_node_ous": {
            "enable": True,
            "client_ou_identifier": unit("client"),
            "peer_ou_identifier": unit("peer", LONE),
            "admin_ou_identifier": unit("admin"),
        },
    }
    return msp_config_pb2.MSPConfig(config=packed(msp_config_pb2.FabricMSPConfig(**settings | more)))


MSPS = {
    "tree": msp("tree", revocation_list=[revocation(LONE, REVOKED, LONE), revocation(LONE, MISFILED, ROOT)]),
    "units": msp("units", organizational_unit_identifiers=[unit("ward", LOWEST)]),
    "unnamed": msp("unnamed", intermediate_certs=[], revocation_list=[revocation(LONE, REVOKED, None)]),
    "no-roles": msp("no-roles", fabric_node_ous={"enable": True}, admins=[issue(LONE).pem]),
}
UNKNOWN = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3.4"), b"\x05\x00")
CASES = {
    "from the lowest intermediate": ("tree", issue(LOWEST), True),
    "from a root with no intermediates, listed twice": ("tree", issue(LONE), True),
    "from a root that has intermediates": ("tree", issue(ROOT), False),
    "from an intermediate that has one": ("tree", issue(MIDDLE), False),
    "past the root's path length": ("tree", issue(TOO_DEEP), False),
    "an authority": ("tree", issue(LONE, is_ca=True), False),
    "begun before its issuer": ("tree", issue(LONE, days=(-6, 9)), False),
    "begun after its issuer ended": ("tree", issue(LONE, days=(21, 30)), False),
    "outlasting its issuer": ("tree", issue(LONE, days=(-1, 30)), True),
    "for TLS clients alone": ("tree", issue(LONE, critical=purposes(ExtendedKeyUsageOID.CLIENT_AUTH)), False),
    "for TLS servers": ("tree", issue(LONE, critical=purposes(ExtendedKeyUsageOID.SERVER_AUTH)), True),
    "with an unknown critical extension": ("tree", issue(LONE, critical=[UNKNOWN]), False),
    "with Ed25519 before V3_0": ("tree", issue(LONE, key=ed25519.Ed25519PrivateKey.generate()), False),
    "revoked": ("tree", REVOKED, False),
    "on a list that names another key": ("tree", MISFILED, True),
    "beside a list that names no key": ("unnamed", issue(LONE), False),
    "with a role twice": ("tree", issue(LONE, units=["client", "client"]), False),
    "with a role from its authority": ("tree", issue(LONE, units=["peer"]), True),
    "with a role from another": ("tree", issue(LOWEST, units=["peer"]), False),
    "with a second role from another": ("tree", issue(LOWEST, units=["client", "peer"]), False),
    "with no role where none is named": ("no-roles", issue(LONE, units=[]), True),
    "with the required unit": ("units", issue(LOWEST, units=["client", "ward"]), True),
    "with that unit from another authority": ("units", issue(LONE, units=["client", "ward"]), False),
}


class AnyKeySigner(MspSigner):
    def sign(self, message):
        return self.key.sign(message) if isinstance(self.key, ed25519.Ed25519PrivateKey) else super().sign(message)


def signer_of(case):
    msp_id, identity, _ = CASES[case]
    return AnyKeySigner(msp_id, identity.certificate, identity.key)


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    def admit_readers(channel):
        """They have no peers, so org1 endorses for them."""
        organisations = channel.groups["Application"].groups
        channel.groups["Application"].policies["Endorsement"].CopyFrom(organisations["org1"].policies["Endorsement"])
        for name, config in MSPS.items():
            organisations[name].CopyFrom(organisations["org1"])
            del organisations[name].values["AnchorPeers"]
            organisations[name].values["MSP"].value = packed(config)
            organisations[name].policies["Readers"].policy.value = packed(signed_by_any([(name, "MEMBER")]))

    with running_network(tmp_path_factory.mktemp("identities"), 1, configure=admit_readers) as network:
        yield network.folder.connection(network.folder.plan.organisations[0])


@pytest.mark.parametrize("case", CASES)
def test_the_audit_on_an_identity(case):
    assert bool(Membership(list(MSPS.values())).member(signer_of(case).creator)) == CASES[case][2]


@pytest.mark.parametrize("case", CASES)
def test_a_real_peer_on_the_same_identity(case, connection):
    with closing(Peer(connection.peers[0], connection, signer_of(case))) as peer:
        if CASES[case][2]:
            assert peer.last_block() > 0
        else:
            with pytest.raises(FabricError, match="access denied"):
                peer.last_block()


def test_ed25519_counts_once_the_channel_allows_it():
    assert Membership(list(MSPS.values()), allows_ed25519=True).member(signer_of("with Ed25519 before V3_0").creator)
