"""Holds the server to each reason that it gave for leaving a client out."""

from collections.abc import Mapping
from typing import get_args

from fedwitness.chaincode import records
from fedwitness.fl_nodes.round_rules import fault_in_metadata
from fedwitness.fl_nodes.weights import UnusableModel, load_weights

from .findings import Place
from .rounds import Published, Round


def diverged(excluded: Mapping[str, str], models: int) -> list[str]:
    """The clients whose models overflowed, if those are several and most of the round's. They then share a cause."""
    overflowed = [client for client, reason in excluded.items() if reason == "non-finite"]
    return overflowed if 2 * len(overflowed) > max(models, 2) else []


def check_exclusions(task: records.Task, closed: Round, closing: records.GlobalModel, place: Place) -> None:
    server = task.node_id
    if overflowed := diverged(closing.excluded, len(closed.models)):
        message = f"{len(overflowed)} of the round's {len(closed.models)} models hold NaN or infinity."
        place.note("diverged", None, f"{message} The global model or the learning rate is the likely cause.")
    for client in records.in_node_order(closing.excluded):
        reason = closing.excluded[client]
        if reason == "absent" and client in closed.answered_in:
            place.suspect(
                "absent-with-record",
                client,
                f"{server} called {client} absent, but its answer is in block {closed.answered_in[client]}. "
                "It came at the last moment, was withheld, or was ignored.",
            )
        elif reason in get_args(records.TransferFault):
            place.suspect(
                "transfer-failed",
                client,
                f"{client} published its model in block {closed.answered_in[client]}, and {server} says that "
                f"it did not arrive ({reason}). The network, the client or the server may be at fault.",
            )
        elif reason in get_args(records.MetadataFault):
            _check_metadata_reason(task, closed.models[client], reason, place)
        elif reason in get_args(records.FileFault):
            _check_file_reason(task, closed.models[client], reason, place, bool(overflowed))
    _check_quorum(task, closing, place)


def check_repair(before: records.GlobalModel, closing: records.GlobalModel, place: Place) -> None:
    """A repair fetches nothing, so what the server had when it first closed the round, it still has."""
    for client in before.usable:
        if (reason := closing.excluded.get(client)) in ("absent", *get_args(records.TransferFault)):
            message = f"{closing.node_id} excluded {client} as {reason}, but had its model in {before.task_id}."
            place.prove("false-exclusion", closing.node_id, message)


def _check_metadata_reason(task: records.Task, local: Published[records.LocalModel], reason: str, place: Place) -> None:
    record = local.record
    if fault_in_metadata(record, task) != reason:
        evidence = (
            f"its record in block {local.block} has {record.num_samples} samples and {record.size} bytes; "
            f"the task asks for at least {task.min_samples} and at most {task.max_model_size}"
        )
        _prove_false_reason(task, record, reason, evidence, place)


def _check_file_reason(
    task: records.Task, local: Published[records.LocalModel], reason: str, place: Place, has_diverged: bool
) -> None:
    record, client = local.record, local.record.node_id
    if local.file is None or local.file.stat().st_size > task.max_model_size:
        place.cannot_check("exclusion", client, f"No usable file shows whether {client}'s model was {reason}.")
        return
    try:
        load_weights(local.file, task.model.tensors)
    except UnusableModel as fault:
        if fault.reason != reason:
            _prove_false_reason(task, record, reason, f"the file is {fault.reason} instead", place)
        # No proof against the client: honest training can diverge.
        message = f"{client} signed a model in block {local.block} that is unusable, and was excluded: {fault}."
        if not (has_diverged and fault.reason == "non-finite"):
            place.suspect("unusable-model", client, message)
    else:
        _prove_false_reason(task, record, reason, f"the file that it signed in block {local.block} is sound", place)


def _prove_false_reason(
    task: records.Task, record: records.LocalModel, reason: str, evidence: str, place: Place
) -> None:
    message = f"{task.node_id} excluded {record.node_id} as {reason}, but {evidence}."
    place.prove("false-exclusion", task.node_id, message)


def _check_quorum(task: records.Task, closing: records.GlobalModel, place: Place) -> None:
    held_back = sum(reason == "too-few-clients" for reason in closing.excluded.values())
    by_rule = sum(reason.startswith(records.RULE_REASONS) for reason in closing.excluded.values())
    usable = len(closing.included) + held_back + by_rule
    if usable >= task.min_clients:
        is_right = not held_back and closing.skipped == (None if closing.included else "by-rule")
    else:
        is_right = usable == held_back and closing.skipped == "too-few-clients"
    if not is_right:
        place.prove(
            "wrong-quorum",
            task.node_id,
            f"By its own record {task.node_id} had {usable} usable models of {task.min_clients} needed; "
            f"yet it included {len(closing.included)} and marked the round as "
            f"{'skipped' if closing.skipped else 'not skipped'}.",
        )
