"""Rules for one round: the server opens it, clients answer, and the next global model closes it."""

from typing import Any

from . import records
from .envelope import Transaction
from .refusal import Refusal
from .state import Parts, TaskState


def keys_read_for(record: records.Record) -> list[Parts]:
    """Only keys that an accepted record reads anyway: one more would be one more cause of conflicts."""
    if not isinstance(record, records.ModelRecord | records.Decline):
        return []
    now, node_id = record.round_id, record.node_id
    keys: list[Parts] = [("join", node_id), ("round", now)]
    if not isinstance(record, records.GlobalModel):
        return [*keys, ("seat", now, node_id), ("record", now, node_id), ("round", now + 1)]
    answered = [*record.included, *(client for client, why in record.excluded.items() if why not in records.UNREAD)]
    keys += [("record", now - 1, signer) for signer in (node_id, *answered) if now > 1]
    keys += [(kind, client) for client in record.cohort for kind in ("member", "removed")]
    return [*keys, ("change", record.membership + 1)]


def publish_local(task: TaskState, record: records.LocalModel, transaction: Transaction) -> None:
    opened = _require_free_seat(task, record)
    if record.base_sha256 != opened["sha256"]:
        raise Refusal("wrong-base", f"the base is not the global model of round {record.round_id}")
    joined_with = _require_joined(task, record.node_id)["num_samples"]
    if record.num_samples > joined_with:
        raise Refusal(
            "too-many-samples",
            f"{record.node_id} claims {record.num_samples} samples but joined with {joined_with}",
        )
    _store(task, record, transaction)


def decline(task: TaskState, record: records.Decline, transaction: Transaction) -> None:
    _require_free_seat(task, record)
    _require_joined(task, record.node_id)
    _store(task, record, transaction)


def publish_global(task: TaskState, record: records.GlobalModel, transaction: Transaction) -> None:
    task.require_owner(record.node_id)
    _require_joined(task, record.node_id)
    if task.get("round", record.round_id) is not None:
        raise Refusal("conflict", f"round {record.round_id} has a global model already")
    if record.min_clients != task.rules["min_clients"]:
        raise Refusal("malformed", "min_clients differs from the task's")
    for nodes in record.cohort, record.included:
        if nodes != records.in_node_order(set(nodes)):
            raise Refusal("malformed", "cohort and included must list each node once, in node order")
    if record.round_id > task.rules["rounds"] and record.cohort:
        raise Refusal("stop-rule", f"the task has only {task.rules['rounds']} rounds")

    opener, without = _opener_of_last_round(task, record)
    last = _require_last_round(opener, record)
    _require_accounts(opener, record, last["cohort"], without)
    removed = _removals_taking_effect(task, last["membership"] if opener is task else 0, record.membership)
    for node_id in record.cohort:
        gone = node_id in removed or task.get("removed", node_id)
        if gone or node_id == record.node_id or task.get("member", node_id) is None:
            raise Refusal("not-a-member", f"{node_id} is in the cohort but is not a client of this task")

    for node_id in sorted(removed):
        task.put("removed", node_id, value=record.round_id)
    for node_id in record.cohort:
        task.put("seat", record.round_id, node_id, value=True)
    task.put("round", record.round_id, value={"sha256": record.sha256, "final": not record.cohort})
    _store(task, record, transaction)


def _opener_of_last_round(task: TaskState, record: records.GlobalModel) -> tuple[TaskState, list[str]]:
    """The task in which the round that `record` closes took place, and whom a repair leaves out of it."""
    repaired = task.rules.get("repaired_round")
    if repaired is None or record.round_id > repaired + 1:
        return task, []
    if record.round_id <= repaired:
        raise Refusal("closed-round", f"this repair goes on after round {repaired}")
    parent = task.get("task")["fields"]["parent"]
    return task.of(parent["task_id"]), parent["without"]


def _require_last_round(task: TaskState, record: records.GlobalModel) -> dict[str, Any]:
    """The fields of the global model that `record` follows."""
    if record.round_id == 1:
        parent = task.rules["parent"]
        if record.base_sha256 != parent or parent not in (None, record.sha256):
            raise Refusal("wrong-base", "the first global model is its parent's, or else has no base")
        return {"cohort": [], "membership": 0}
    stored = task.get("record", record.round_id - 1, record.node_id)
    if stored is None:
        raise Refusal("future-round", f"round {record.round_id - 1} has not opened")
    last: dict[str, Any] = stored["envelope"]["fields"]
    if not last["cohort"]:
        raise Refusal("finished", f"the global model of round {record.round_id - 1} was the final one")
    if record.base_sha256 != last["sha256"]:
        raise Refusal("wrong-base", f"the base is not the global model of round {record.round_id - 1}")
    return last


def _require_accounts(task: TaskState, record: records.GlobalModel, last_cohort: list[str], without: list[str]) -> None:
    if records.in_node_order([*record.included, *record.excluded]) != last_cohort:
        raise Refusal("unaccounted", "each member of the last cohort must be either included or excluded")
    if {node_id for node_id, why in record.excluded.items() if why == "removed"} != {*without} & {*last_cohort}:
        raise Refusal("unaccounted", "the clients excluded as removed must be those that the repair names")
    answers = {}
    for node_id in last_cohort:
        reason = record.excluded.get(node_id)
        # An absent client's key is not read, so its late record cannot void the close.
        if reason in records.UNREAD:
            continue
        stored = task.get("record", record.round_id - 1, node_id)
        method = "roundDecline" if reason == "declined" else "metadataPublish"
        if stored is None or stored["envelope"]["method"] != method:
            raise Refusal("unaccounted", f"{node_id} has no {method} in round {record.round_id - 1}")
        answers[node_id] = stored["tx_id"]
    if record.inputs_sha256 != records.inputs_digest(answers):
        raise Refusal("unaccounted", "the server read other answers than those on the ledger")


def _removals_taking_effect(task: TaskState, before: int, now: int) -> set[str]:
    changes = [task.get("change", sequence) for sequence in range(before + 1, now + 1)]
    if now < before or None in changes or task.get("change", now + 1) is not None:
        raise Refusal("stale-membership", "membership is not the number of changes on the ledger")
    return {change["fields"]["member_id"] for change in changes if change["method"] == "nodeRemove"}


def _require_free_seat(task: TaskState, record: records.LocalModel | records.Decline) -> dict[str, Any]:
    round_id, node_id = record.round_id, record.node_id
    opened: dict[str, Any] | None = task.get("round", round_id)
    if opened is None:
        raise Refusal("future-round", f"round {round_id} has not opened")
    if not task.get("seat", round_id, node_id):
        raise Refusal("not-in-cohort", f"{node_id} is not in the cohort of round {round_id}")
    if task.get("record", round_id, node_id) is not None:
        raise Refusal("conflict", f"{node_id} has another record in round {round_id}")
    if task.get("round", round_id + 1) is not None:
        raise Refusal("closed-round", f"round {round_id} has closed")
    return opened


def _require_joined(task: TaskState, node_id: str) -> dict[str, Any]:
    join = task.get("join", node_id)
    if join is None:
        raise Refusal("not-joined", f"{node_id} has not called nodeJoin")
    fields: dict[str, Any] = join["fields"]
    return fields


def _store(task: TaskState, record: records.ModelRecord | records.Decline, transaction: Transaction) -> None:
    value = {"tx_id": transaction.tx_id, "envelope": transaction.envelope}
    task.put("record", record.round_id, record.node_id, value=value)
