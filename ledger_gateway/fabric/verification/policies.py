"""Whether a set of signers satisfies one of a channel's policies."""

from collections.abc import Sequence

from fabric_protos.common import policies_pb2
from fabric_protos.msp import msp_principal_pb2

from ..messages import Message
from .membership import Member, Membership

_Principal = msp_principal_pb2.MSPPrincipal
_Meta = policies_pb2.ImplicitMetaPolicy


class Policies:
    """Evaluates the policies of one channel configuration."""

    def __init__(self, channel_group: Message, membership: Membership) -> None:
        self._channel_group = channel_group
        self._membership = membership

    def exists(self, path: str) -> bool:
        return self._find(path) is not None

    def named(self, path: str, signers: Sequence[Member]) -> bool:
        """Whether the signers meet the policy at an absolute `path`. A missing policy is never met."""
        if (found := self._find(path)) is None:
            return False
        group, policy = found
        if policy.type == policies_pb2.Policy.SIGNATURE:
            return self.signature(policies_pb2.SignaturePolicyEnvelope.FromString(policy.value), signers)
        if policy.type != policies_pb2.Policy.IMPLICIT_META:
            return False
        meta, folder, count = _Meta.FromString(policy.value), path.rpartition("/")[0], len(group.groups)
        needed = {_Meta.ALL: count, _Meta.MAJORITY: count // 2 + 1}.get(meta.rule, 1)
        met = sum(self.named(f"{folder}/{name}/{meta.sub_policy}", signers) for name in group.groups)
        return met >= min(needed, count)

    def application(self, policy: Message, signers: Sequence[Member]) -> bool:
        """Whether the signers meet an endorsement policy, which is inline or names one of the channel's."""
        if policy.HasField("signature_policy"):
            return self.signature(policy.signature_policy, signers)
        path = policy.channel_config_policy_reference
        return self.named(path if path.startswith("/") else f"/Channel/{path}", signers)

    def signature(self, policy: Message, signers: Sequence[Member]) -> bool:
        """Whether the signers meet a signature policy. As in Fabric, each counts for the first place that it fits."""

        def left_after(rule: Message, unused: list[Member]) -> list[Member] | None:
            if rule.HasField("n_out_of"):
                met = 0
                for part in rule.n_out_of.rules:
                    if (left := left_after(part, unused)) is not None:
                        met, unused = met + 1, left
                return unused if met >= rule.n_out_of.n else None
            if not 0 <= rule.signed_by < len(policy.identities):
                return None
            taken = next((m for m in unused if self._fits(m, policy.identities[rule.signed_by])), None)
            return None if taken is None else [member for member in unused if member is not taken]

        return left_after(policy.rule, list(signers)) is not None

    def _fits(self, member: Member, principal: Message) -> bool:
        match principal.principal_classification:
            case _Principal.ROLE:
                role = msp_principal_pb2.MSPRole.FromString(principal.principal)
                is_held = any(getattr(msp_principal_pb2.MSPRole, name) == role.role for name in member.roles)
                return bool(role.msp_identifier == member.msp_id and is_held)
            case _Principal.ORGANIZATION_UNIT:
                unit = msp_principal_pb2.OrganizationUnit.FromString(principal.principal)
                return bool(
                    unit.msp_identifier == member.msp_id and unit.organizational_unit_identifier in member.units
                )
            case _Principal.IDENTITY:
                return self._membership.member(principal.principal) == member
        return False

    def _find(self, path: str) -> tuple[Message, Message] | None:
        if not path.startswith("/Channel/"):
            return None
        *names, last = path.removeprefix("/Channel/").split("/")
        group = self._channel_group
        for name in names:
            if name not in group.groups:
                return None
            group = group.groups[name]
        return (group, group.policies[last].policy) if last in group.policies else None
