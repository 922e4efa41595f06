"""Checks that each file which a record names is there, with the signed digest and size."""

from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed

from ..context import AuditContext
from ..files import ModelFiles
from ..findings import Finding, Location
from .base import Check, location_of


class ModelFilesCheck(Check):
    """Hashes the signer's and the server's copy of each model, payload, sum and masked vector, and other files."""

    codes = ("model-missing", "wrong-size", *ModelFiles.codes)
    covers = (records.GlobalModel, records.LocalModel, records.SumRequest, records.Masked)

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        record = signed.record
        at, signer = location_of(signed), record.node_id
        if isinstance(record, records.SumRequest):
            yield from _check_file("sum", record.sha256, record.size, signer, at, context)
        elif isinstance(record, records.Masked):  # It may be missing, unless there is a dispute.
            yield from check_copies(record.sha256, record.size, signer, at, context)
        if context.is_rereading or not isinstance(record, records.ModelRecord):
            return
        yield from _check_file("model", record.sha256, record.size, signer, at, context)
        if record.payload:
            yield from _check_file("payload", record.payload.sha256, record.payload.size, signer, at, context)
        if isinstance(record, records.GlobalModel):
            closed = Location(record.round_id - 1, signed.block)
            for noun, sha256 in ("model", record.root_sha256), ("file of scores", record.scores_sha256):
                if sha256:
                    yield from _check_file(noun, sha256, None, signer, closed, context)


def _check_file(
    noun: str, sha256: str, size: int | None, signer: str, at: Location, context: AuditContext
) -> Iterator[Finding]:
    if not context.copies(sha256, signer):
        message = f"{signer}'s {noun} {records.weights_file(sha256)} is not in nodes/."
        yield at.unchecked("model-missing", signer, message)
    yield from check_copies(sha256, size, signer, at, context)


def check_copies(sha256: str, size: int | None, signer: str, at: Location, context: AuditContext) -> Iterator[Finding]:
    """Yield the damage to a file's copies, and a proof if the signer gave another size than the file has."""
    for copy in context.copies(sha256, signer):
        yield from context.files.damage(copy, at)
    if size and (file := context.file(sha256, signer)) and (actual := file.stat().st_size) != size:
        yield at.proof("wrong-size", signer, f"{signer} signed a size of {size} bytes for a file that has {actual}.")
