"""Checks each reason that the server gave for leaving a client out."""

from collections.abc import Iterator
from typing import get_args

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.faults import diverged
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.model_file import ModelFile
from fedwitness.fl_nodes.round_rules import fault_in_metadata, files_of, largest_file
from fedwitness.fl_nodes.weights import UnusableModel

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, answer_of, closing_of


class ExclusionsCheck(Check):
    """A fault in a record or a file can be verified. A failed transfer is the server's word, so only a suspicion."""

    codes = ("false-exclusion", "unusable-model", "transfer-failed", "absent-with-record", "exclusion", "diverged")
    covers = (records.GlobalModel, records.LocalModel)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        server, (closing, at) = context.task.node_id, closing_of(round)
        if overflowed := [] if context.task.secure else diverged(closing.excluded, len(round.models)):
            message = f"{len(overflowed)} of the round's {len(round.models)} models hold NaN or infinity."
            yield at.note("diverged", None, f"{message} The global model or the learning rate is the likely cause.")
        for client, reason in round.excluded.items():
            if not (answer := answer_of(round, client)):
                continue
            is_lost = reason in ("absent", *get_args(records.TransferFault))
            if is_lost and context.had_withdrawn(client, at.block or 0):
                continue
            if reason == "absent":
                yield at.suspicion(
                    "absent-with-record",
                    client,
                    f"{server} called {client} absent, but its answer is in block {answer.block}. "
                    "It came at the last moment, was withheld, or was ignored.",
                )
            elif reason in get_args(records.TransferFault):
                yield at.suspicion(
                    "transfer-failed",
                    client,
                    f"{client} answered in block {answer.block}, and {server} says that "
                    f"its file did not arrive ({reason}). The network, the client or the server may be at fault.",
                )
            elif context.task.secure:
                continue  # The other reasons are checked with the round's steps.
            elif reason in get_args(records.MetadataFault):
                yield from _check_metadata_fault(answer, reason, at, context.task)
            elif reason in get_args(records.FileFault):
                yield from _check_file_fault(answer, reason, at, context, has_diverged=bool(overflowed))


def _check_metadata_fault(
    local: Signed[records.LocalModel], reason: str, at: Location, task: records.Task
) -> Iterator[Finding]:
    record = local.record
    if fault_in_metadata(record, task) != reason:
        evidence = (
            f"its record in block {local.block} has {record.num_samples} samples and {record.size} bytes; "
            f"the task asks for at least {task.min_samples} and at most {task.max_model_size}"
        )
        if record.payload:
            evidence += f". Its payload has {record.payload.size} bytes"
        yield _false_exclusion(task, record, reason, evidence, at)
    elif reason == "too-large" and task.model.frozen:
        # Frozen tensors are in no round's file, so an attempt to change them shows as a file that is too large.
        message = (
            f"{record.node_id} signed a model in block {local.block} that is too large, and was excluded: it has "
            f"{record.size} bytes, and the trained tensors need at most {task.max_model_size}."
        )
        yield at.suspicion("unusable-model", record.node_id, message)


def _check_file_fault(
    local: Signed[records.LocalModel], reason: str, at: Location, context: AuditContext, has_diverged: bool
) -> Iterator[Finding]:
    task, record, client = context.task, local.record, local.record.node_id
    try:
        for signed_file, tensors in files_of(record, task):
            file = context.file(signed_file.sha256, client)
            if file is None or file.stat().st_size > largest_file(task):
                yield at.unchecked("exclusion", client, f"No usable file shows whether {client}'s model was {reason}.")
                return
            ModelFile(file, tensors).checked()
    except UnusableModel as fault:
        if fault.reason != reason:
            yield _false_exclusion(task, record, reason, f"the file is {fault.reason} instead", at)
        # No proof against the client: honest training can diverge.
        message = f"{client} signed a model in block {local.block} that is unusable, and was excluded: {fault}."
        if not (has_diverged and fault.reason == "non-finite"):
            yield at.suspicion("unusable-model", client, message)
    else:
        yield _false_exclusion(task, record, reason, f"the file that it signed in block {local.block} is sound", at)


def _false_exclusion(
    task: records.Task, record: records.LocalModel, reason: str, evidence: str, at: Location
) -> Finding:
    message = f"{task.node_id} excluded {record.node_id} as {reason}, but {evidence}."
    return at.proof("false-exclusion", task.node_id, message)
