"""Notes each change to a task's members."""

from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed

from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of


class MembershipCheck(Check):
    """The owner may admit and remove clients, and the contract verifies that. A reader should still know."""

    codes = ("members-changed",)
    covers = (records.Admission, records.Removal)

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        match signed.record:
            case records.Admission(member=member):
                verb, client = "admitted", member.node_id
            case records.Removal(member_id=client):
                verb = "removed"
            case _:
                return
        yield location_of(signed).note("members-changed", client, f"{signed.record.node_id} {verb} {client}.")
