"""Reports each client that says that the global model did not reach it."""

from collections.abc import Iterator
from typing import Any, get_args

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed

from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of


class DeclinesCheck(Check):
    """A client may decline a round by choice, or because it is unavailable. Neither is a finding."""

    codes = ("download-failed",)
    covers = (records.Decline,)

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        record = signed.record
        if isinstance(record, records.Decline) and record.reason in get_args(records.TransferFault):
            yield location_of(signed).suspicion(
                "download-failed",
                record.node_id,
                f"{record.node_id} says that the global model did not reach it ({record.reason}). "
                "The network, the client or the server may be at fault.",
            )
