"""Checks a task's first global model against what the task declared."""

from collections.abc import Iterator

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.model_file import ModelFile
from fedwitness.fl_nodes.weights import UnusableModel

from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of


class FirstModelCheck(Check):
    """The first model must have the task's tensors, and be the one that `start_from` names."""

    codes = ("unusable-global-model", "wrong-start", "start-from")
    covers = (records.Task, records.GlobalModel)

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        if last:
            return
        task, record, at = context.task, signed.record, location_of(signed)
        server = task.node_id
        if (start := task.start_from) and start.first_model_sha256 != record.sha256:
            yield at.proof(
                "wrong-start",
                server,
                f"{server} declared that the task starts from {start.name!r}, as the model "
                f"{start.first_model_sha256[:12]}, but signed {record.sha256[:12]} as its first.",
            )
        elif start and start.sha256 != record.sha256:
            message = f"{server} says that it made the first model from {start.name!r} ({start.sha256[:12]})."
            yield at.note("start-from", server, f"{message} To check that, compare their tensors.")
        try:
            if file := context.file(record.sha256, server):
                ModelFile(file, task.model.tensors).checked()
        except UnusableModel as fault:
            message = f"{server} signed a first model that does not fit its own task: {fault}."
            yield at.proof("unusable-global-model", server, message)
