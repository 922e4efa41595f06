"""Notes each change to a task's members, their keys and their addresses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.identity import fingerprint
from fedwitness.fl_nodes.history import Signed

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, location_of


class MembershipCheck(Check):
    """The owner may change members and keys, and the contract verifies that. A reader should still know."""

    codes = ("members-changed", "key-changed", "address-changed")
    covers = (records.Admission, records.Removal, records.KeyChange, records.AddressChange)

    def __init__(self) -> None:
        self._listed: list[tuple[records.Member, Location]] = []

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        record, at = signed.record, location_of(signed)
        match record:
            case records.Task(members=members):
                self._listed = [(member, at) for member in members]
            case records.Admission(member=member):
                self._listed.append((member, at))
                yield at.note("members-changed", member.node_id, f"{record.node_id} admitted {member.node_id}.")
            case records.Removal(member_id=client):
                yield at.note("members-changed", client, f"{record.node_id} removed {client}.")
            case records.KeyChange():
                yield at.note("key-changed", record.member_id, record.in_words())
            case records.AddressChange():
                yield at.note("address-changed", record.node_id, f"{record.node_id} gave its address anew.")

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        report = context.report
        for n, found in enumerate(report.findings):  # A key may have been revoked only after it signed.
            if found.node_id and found.task_id == context.task.task_id:
                holder, why = report.holders.attribute(found.task_id, found.node_id, found.round_id, found.block)
                if holder == found.node_id and not found.message.endswith(why):
                    report.findings[n] = replace(found, message=found.message + why)
        for member, at in self._listed:
            if report.holders.is_unexplained(context.task.task_id, member):
                message = (
                    f"{context.task.node_id} listed the key {fingerprint(member.public_key)} for {member.node_id}. "
                    "An earlier task had another, and no record says that it was replaced."
                )
                yield at.note("key-changed", member.node_id, message)
