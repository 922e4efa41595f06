"""Checks the file of the tensors that training never changes."""

from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed
from fedwitness.fl_nodes.model_file import ModelFile
from fedwitness.fl_nodes.weights import UnusableModel

from ..context import AuditContext
from ..files import ModelFiles
from ..findings import Finding
from .base import Check, location_of
from .model_files import check_copies


class FrozenFileCheck(Check):
    """The file must be there, intact, and hold the tensors that the task pins. It is never pruned."""

    codes = ("frozen-missing", "unusable-global-model", "wrong-size", *ModelFiles.codes)
    covers = (records.Task,)

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        task, at = signed.record, location_of(signed)
        # A repair has its parent's file, which was checked with the parent.
        if not isinstance(task, records.Task) or not (frozen := task.model.frozen):
            return
        if task.repairs or context.is_rereading:
            return
        server = task.node_id
        if not context.copies(frozen.sha256, server):
            message = f"The file of the frozen tensors, {records.weights_file(frozen.sha256)}, is not in nodes/."
            yield at.unchecked("frozen-missing", server, message)
        yield from check_copies(frozen.sha256, frozen.size, server, at, context)
        try:
            if file := context.file(frozen.sha256, server):
                ModelFile(file, frozen.tensors).checked()
        except UnusableModel as fault:
            message = f"{server} signed a file of frozen tensors that does not fit its own task: {fault}."
            yield at.proof("unusable-global-model", server, message)
