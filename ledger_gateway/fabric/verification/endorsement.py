"""Checks a transaction's endorsements against the chaincode definitions that earlier blocks committed."""

import re
from collections.abc import Mapping, Sequence

from fabric_protos.peer import collection_pb2, policy_pb2
from fabric_protos.peer.lifecycle import chaincode_definition_pb2, db_pb2

from ...ledger import CannotOpenLedger
from .channel_config import ChannelConfig
from .membership import Member
from .transactions import EndorsedTransaction, Key

LIFECYCLE = "_lifecycle"

_FIELD = re.compile(r"namespaces/fields/([^/]+)/(ValidationInfo|Collections)")
_IMPLICIT = "_implicit_org_"


class Definitions:
    """Tracks each chaincode's endorsement policy and collections, from the writes to `_lifecycle`."""

    def __init__(self) -> None:
        self._fields: dict[tuple[str, str], bytes] = {}

    def commit(self, writes: Mapping[Key, bytes | None]) -> None:
        for key, value in writes.items():
            if (key.namespace, key.collection) == (LIFECYCLE, "") and (field := _FIELD.fullmatch(key.name)):
                self._fields[field[1], field[2]] = db_pb2.StateData.FromString(value or b"").Bytes

    def is_endorsed(self, transaction: EndorsedTransaction, config: ChannelConfig) -> bool:
        """Whether the endorsers meet the policy of each place written to. With no write, the chaincode's applies."""
        signers = config.membership.signers(transaction.endorsements)
        places = {(key.namespace, key.collection) for key in transaction.writes}
        if not any(namespace == transaction.chaincode for namespace, _ in places):
            places.add((transaction.chaincode, ""))
        return all(self._meets_policy(namespace, collection, signers, config) for namespace, collection in places)

    def _meets_policy(self, namespace: str, collection: str, signers: Sequence[Member], config: ChannelConfig) -> bool:
        policies, organisations = config.policies, {signer.msp_id for signer in signers}
        if namespace != LIFECYCLE and (namespace, "ValidationInfo") not in self._fields:
            return False
        if collection.startswith(_IMPLICIT):
            owner = collection.removeprefix(_IMPLICIT)
            if owner not in config.group_of_msp:
                return False
            path = f"{config.group_of_msp[owner]}/Endorsement"
            return policies.named(path, signers) if policies.exists(path) else owner in organisations
        if collection:
            package = collection_pb2.CollectionConfigPackage.FromString(
                self._fields.get((namespace, "Collections"), b"")
            )
            defined = {c.static_collection_config.name: c.static_collection_config for c in package.config}
            if collection not in defined:
                return False
            if defined[collection].HasField("endorsement_policy"):
                return policies.application(defined[collection].endorsement_policy, signers)
        if namespace == LIFECYCLE:
            path = "/Channel/Application/LifecycleEndorsement"
            is_majority = len(organisations & config.group_of_msp.keys()) > len(config.group_of_msp) // 2
            return policies.named(path, signers) if policies.exists(path) else is_majority
        info = chaincode_definition_pb2.ChaincodeValidationInfo.FromString(self._fields[namespace, "ValidationInfo"])
        if info.validation_plugin != "vscc":
            raise CannotOpenLedger(f"chaincode {namespace!r} has a validation plug-in, which cannot be run here")
        return policies.application(policy_pb2.ApplicationPolicy.FromString(info.validation_parameter), signers)
