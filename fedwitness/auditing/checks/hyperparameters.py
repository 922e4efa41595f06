"""Notes each change to the hyperparameters that the server asks of the clients."""

from collections.abc import Iterator

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of


class HyperparametersCheck(Check):
    """The server may change them between rounds, as the debugger does."""

    codes = ("hyperparameters-changed",)
    covers = (records.GlobalModel,)

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        server, asked = context.task.node_id, signed.record.hyperparameters
        if last and asked != (before := last.global_record.record.hyperparameters):
            message = f"{server} changed the hyperparameters from {before} to {asked}."
            yield location_of(signed).note("hyperparameters-changed", server, message)
