"""Notes the rules whose results rest on data that only the server has."""

from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed

from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of


class ServerDataCheck(Check):
    """The replay takes what the server says that its data showed as given, and a reader should know."""

    codes = ("server-data",)
    covers = (records.Task, records.GlobalModel)

    _has_noted = False

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        record, task = signed.record, context.task
        has_scores = isinstance(record, records.GlobalModel) and record.scores_sha256
        if self._has_noted or task.repairs or not (task.server_data_sha256 or has_scores):
            return
        self._has_noted = True
        rules = ", ".join(f"{label} ({digest[:12]})" for label, digest in task.server_data_sha256.items())
        message = f"These rules use samples of {task.node_id}, with the digests given: {rules}."
        if not rules:
            message = f"A rule has {task.node_id} run the models, which an audit does not do."
        yield location_of(signed).note("server-data", task.node_id, f"{message} What they showed is its own word.")
