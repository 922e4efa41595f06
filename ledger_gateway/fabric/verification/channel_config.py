"""A channel's configuration, and the check that its administrators signed each change to it."""

from collections.abc import Iterator
from typing import Any

from fabric_protos.common import common_pb2, configtx_pb2
from fabric_protos.common.configuration_pb2 import Capabilities
from fabric_protos.msp import msp_config_pb2
from fabric_protos.orderer import configuration_pb2

from ...ledger import CannotOpenLedger
from ..messages import Message
from .membership import Membership
from .policies import Policies

# (the group that holds it or, for a group, its own path; its kind; its name)
_Place = tuple[str, str, str]


class UnauthorisedChange(Exception):
    """A configuration block makes a change that the channel's administrators did not sign."""


class ChannelConfig:
    """One version of a channel's configuration: its members and its policies."""

    def __init__(self, channel: str, config: Message) -> None:
        self.channel = channel
        self._sequence = config.sequence
        self._elements = dict(_flatten(config.channel_group, "/Channel"))
        msps = {
            group: msp_config_pb2.MSPConfig.FromString(content)
            for (group, kind, name), (_, _, content) in self._elements.items()
            if (kind, name) == ("value", "MSP")
        }
        enabled = self._elements.get(("/Channel", "value", "Capabilities"), (0, "", b""))[2]
        self.membership = Membership(list(msps.values()), "V3_0" in Capabilities.FromString(enabled).capabilities)
        self.policies = Policies(config.channel_group, self.membership)
        self.group_of_msp: dict[str, str] = {
            msp_config_pb2.FabricMSPConfig.FromString(msp.config).name: group
            for group, msp in msps.items()
            if msp.type == 0 and group.startswith("/Channel/Application/")
        }
        consensus = self._elements.get(("/Channel/Orderer", "value", "ConsensusType"), (0, "", b""))[2]
        if configuration_pb2.ConsensusType.FromString(consensus).type == "BFT":
            raise CannotOpenLedger("the channel is ordered by BFT, and only Raft's blocks can be verified")

    def changed_by(self, envelope: Message) -> "ChannelConfig":
        """Return the configuration in `envelope`, or raise `UnauthorisedChange`.

        The orderer writes a configuration block, but only the administrators may decide what is in it.
        """
        changed = ChannelConfig(self.channel, envelope.config)
        payload = common_pb2.Payload.FromString(envelope.last_update.payload)
        request = configtx_pb2.ConfigUpdateEnvelope.FromString(payload.data)
        update = configtx_pb2.ConfigUpdate.FromString(request.config_update)
        if update.channel_id != self.channel or changed._sequence != self._sequence + 1:
            raise UnauthorisedChange("it is not the next change to this channel")
        signers = self.membership.signers(
            [
                (
                    common_pb2.SignatureHeader.FromString(signed.signature_header).creator,
                    signed.signature_header + request.config_update,
                    signed.signature,
                )
                for signed in request.signatures
            ]
        )
        asked = dict(_flatten(update.write_set, "/Channel"))
        for place, element in changed._elements.items():
            before = self._elements.get(place)
            if element == before:
                continue
            name = f"{place[0]}/{place[2]}".rstrip("/")
            if asked.get(place) != element or element[0] != (before[0] + 1 if before else 0):
                raise UnauthorisedChange(f"{name!r} is not as the signed update has it")
            # Something new needs no policy of its own: it changes the group that holds it.
            if before:
                policy = before[1] if before[1].startswith("/") else f"{place[0]}/{before[1]}"
                if not self.policies.named(policy, signers):
                    raise UnauthorisedChange(f"the change to {name!r} does not satisfy {policy!r}")
        return changed


def _flatten(group: Message, path: str) -> Iterator[tuple[_Place, tuple[int, str, Any]]]:
    """Yield each element of a configuration group, with its version, the policy for changing it, and its content."""
    members = set(group.groups), set(group.values), set(group.policies)
    yield (path, "group", ""), (group.version, group.mod_policy, members)
    for name, value in group.values.items():
        yield (path, "value", name), (value.version, value.mod_policy, value.value)
    for name, policy in group.policies.items():
        yield (
            (path, "policy", name),
            (policy.version, policy.mod_policy, (policy.policy.type, policy.policy.value)),
        )
    for name, inner in group.groups.items():
        yield from _flatten(inner, f"{path}/{name}")
