"""The channel's configuration: its first block, and the update that adds an organisation."""

import hashlib
from collections.abc import Mapping, Sequence

from fabric_protos.common import common_pb2, configtx_pb2, configuration_pb2, policies_pb2
from fabric_protos.msp import msp_config_pb2, msp_principal_pb2
from fabric_protos.orderer import configuration_pb2 as orderer_pb2
from fabric_protos.orderer.etcdraft import configuration_pb2 as raft_pb2
from fabric_protos.peer import configuration_pb2 as peer_pb2

from fedwitness.ledger_gateway.fabric.messages import Message, packed, signature_header, signed_envelope
from fedwitness.ledger_gateway.fabric.msp import MspSigner

from .node_files import ROLES
from .plan import CHANNEL, HOST, ORDERING, Orderer, Organisation

# A round waits for two blocks in a row, so Fabric's usual 2 s would be most of it.
BATCH_TIMEOUT = "20ms"

_ADMINS = "Admins"
_META = {"Readers": ("ANY", "Readers"), "Writers": ("ANY", "Writers"), _ADMINS: ("MAJORITY", _ADMINS)}


def signed_by_any(principals: Sequence[tuple[str, str]]) -> Message:
    """Build a policy that any one of these (MSP id, role) satisfies."""
    roles = [msp_principal_pb2.MSPRole(msp_identifier=msp_id, role=role) for msp_id, role in principals]
    return policies_pb2.SignaturePolicyEnvelope(
        rule={"n_out_of": {"n": 1, "rules": [{"signed_by": n} for n in range(len(roles))]}},
        identities=[{"principal": packed(role)} for role in roles],
    )


def organisation_group(organisation: Organisation, root: bytes) -> Message:
    """Build an organisation's configuration group: its MSP, its policies and its anchor peer."""
    roles = {
        "Readers": ["ADMIN", "PEER", "CLIENT"],
        "Writers": ["ADMIN", "CLIENT"],
        _ADMINS: ["ADMIN"],
        "Endorsement": ["PEER"],
    }
    anchors = peer_pb2.AnchorPeers(anchor_peers=[{"host": HOST, "port": organisation.peer_port}])
    return _member_group(organisation.name, root, roles, {"AnchorPeers": anchors})


def genesis_block(members: Mapping[str, Message], orderers: list[tuple[Orderer, bytes]], root: bytes) -> Message:
    """Build the channel's block 0. `members` are the organisations' groups; each orderer comes with its certificate."""
    majority = ("MAJORITY", "Endorsement")
    application = _group(
        members,
        {"Capabilities": _capability("V2_5")},
        _meta_policies(_META | {"Endorsement": majority, "LifecycleEndorsement": majority}),
    )
    channel = _group(
        {"Application": application, "Orderer": _ordering_group(orderers, root)},
        {
            "HashingAlgorithm": configuration_pb2.HashingAlgorithm(name="SHA256"),
            "BlockDataHashingStructure": configuration_pb2.BlockDataHashingStructure(width=2**32 - 1),
            "Capabilities": _capability("V2_0"),  # The newest that Fabric 2.5 and 3 both know.
        },
        _meta_policies(_META),
    )
    about = common_pb2.ChannelHeader(type=common_pb2.CONFIG, version=1, channel_id=CHANNEL, tx_id="genesis")
    about.timestamp.GetCurrentTime()
    config = configtx_pb2.ConfigEnvelope(config={"channel_group": channel})
    payload = common_pb2.Payload(header={"channel_header": packed(about)}, data=packed(config))
    data = packed(common_pb2.Envelope(payload=packed(payload)))
    last_config = common_pb2.Metadata(value=packed(common_pb2.OrdererBlockMetadata(last_config={"index": 0})))
    return common_pb2.Block(
        header={"data_hash": hashlib.sha256(data).digest()},
        data={"data": [data]},
        metadata={"metadata": [packed(last_config), b"", b"", b"", b""]},
    )


def admission(config: Message, name: str, group: Message, admins: Sequence[MspSigner]) -> Message:
    """Build the update that adds an organisation's group, signed by the administrators of those in the channel."""
    current = config.channel_group.groups["Application"]
    unchanged = {
        kind: {key: type(element)(version=element.version) for key, element in getattr(current, kind).items()}
        for kind in ("groups", "values", "policies")
    }
    before = configtx_pb2.ConfigGroup(version=current.version, **unchanged)
    after = configtx_pb2.ConfigGroup(version=current.version + 1, mod_policy=current.mod_policy, **unchanged)
    after.groups[name].CopyFrom(group)
    read_set, write_set = (
        configtx_pb2.ConfigGroup(version=config.channel_group.version, groups={"Application": application})
        for application in (before, after)
    )
    update = packed(configtx_pb2.ConfigUpdate(channel_id=CHANNEL, read_set=read_set, write_set=write_set))
    request = configtx_pb2.ConfigUpdateEnvelope(config_update=update)
    for admin in admins:
        header = packed(signature_header(admin))
        request.signatures.add(signature_header=header, signature=admin.sign(header + update))
    return signed_envelope(admins[0], common_pb2.CONFIG_UPDATE, CHANNEL, request)


def _ordering_group(orderers: list[tuple[Orderer, bytes]], root: bytes) -> Message:
    raft = raft_pb2.ConfigMetadata(
        consenters=[
            {
                "host": HOST,
                "port": orderer.port,
                "client_tls_cert": certificate,
                "server_tls_cert": certificate,
            }
            for orderer, certificate in orderers
        ],
        options={
            "tick_interval": "100ms",
            "election_tick": 10,
            "heartbeat_tick": 1,
            "max_inflight_blocks": 5,
            "snapshot_interval_size": 2**24,
        },
    )
    endpoints = configuration_pb2.OrdererAddresses(addresses=[orderer.address for orderer, _ in orderers])
    roles = {"Readers": ["MEMBER"], "Writers": ["ORDERER"], _ADMINS: ["ADMIN"]}
    return _group(
        {ORDERING: _member_group(ORDERING, root, roles, {"Endpoints": endpoints})},
        {
            "ConsensusType": orderer_pb2.ConsensusType(type="etcdraft", metadata=packed(raft)),
            "BatchSize": orderer_pb2.BatchSize(
                max_message_count=500, absolute_max_bytes=90 * 2**20, preferred_max_bytes=2**21
            ),
            "BatchTimeout": orderer_pb2.BatchTimeout(timeout=BATCH_TIMEOUT),
            "Capabilities": _capability("V2_0"),
        },
        _meta_policies(_META | {"BlockValidation": ("ANY", "Writers")}),
    )


def _member_group(msp_id: str, root: bytes, roles: Mapping[str, list[str]], values: Mapping[str, Message]) -> Message:
    units = {f"{role}_ou_identifier": {"organizational_unit_identifier": role} for role in ROLES}
    msp = msp_config_pb2.FabricMSPConfig(
        name=msp_id,
        root_certs=[root],
        tls_root_certs=[root],
        crypto_config={"signature_hash_family": "SHA2", "identity_identifier_hash_function": "SHA256"},
        fabric_node_ous={"enable": True, **units},
    )
    policies = {
        name: policies_pb2.Policy(
            type=policies_pb2.Policy.SIGNATURE,
            value=packed(signed_by_any([(msp_id, role) for role in allowed])),
        )
        for name, allowed in roles.items()
    }
    return _group({}, {"MSP": msp_config_pb2.MSPConfig(config=packed(msp)), **values}, policies)


def _meta_policies(rules: Mapping[str, tuple[str, str]]) -> dict[str, Message]:
    return {
        name: policies_pb2.Policy(
            type=policies_pb2.Policy.IMPLICIT_META,
            value=packed(policies_pb2.ImplicitMetaPolicy(rule=rule, sub_policy=inner)),
        )
        for name, (rule, inner) in rules.items()
    }


def _capability(name: str) -> Message:
    return configuration_pb2.Capabilities(capabilities={name: configuration_pb2.Capability()})


def _group(groups: Mapping[str, Message], values: Mapping[str, Message], policies: Mapping[str, Message]) -> Message:
    return configtx_pb2.ConfigGroup(
        mod_policy=_ADMINS,
        groups=groups,
        values={
            name: configtx_pb2.ConfigValue(value=packed(value), mod_policy=_ADMINS) for name, value in values.items()
        },
        policies={
            name: configtx_pb2.ConfigPolicy(policy=policy, mod_policy=_ADMINS) for name, policy in policies.items()
        },
    )
