"""Rules for a task's life: its creation, its members and its end."""

from . import records
from .envelope import Transaction
from .refusal import Refusal
from .state import TaskState

_RULE_FIELDS = {"max_samples", "min_clients", "rounds", "stop_at_accuracy"}


def create(task: TaskState, record: records.Task, transaction: Transaction) -> None:
    if task.get("rules") is not None:
        raise Refusal("conflict", f"task {record.task_id} exists already")
    members = [records.Member(node_id=record.node_id, public_key=record.public_key), *record.members]
    if len({member.node_id for member in members}) < len(members):
        raise Refusal("malformed", "a node is listed twice among the members")
    if len({tensor.name for tensor in record.model.tensors}) < len(record.model.tensors):
        raise Refusal("malformed", "a tensor is listed twice")
    if parent := record.parent:
        origin = task.of(parent.task_id).get("round", parent.round_id)
        if origin is None or origin["sha256"] != parent.sha256:
            raise Refusal("wrong-base", "the parent names no global model on this ledger")
    if record.repairs:
        _require_repairable(task.of(record.repairs.task_id), record.repairs.round_id, record)
    task.put("task", value=transaction.envelope)
    task.put(
        "rules",
        value=record.model_dump(include=_RULE_FIELDS)
        | {"owner": record.node_id, "tx_id": transaction.tx_id, "parent": parent and parent.sha256}
        | ({"repaired_round": record.repairs.round_id} if record.repairs else {})
        | ({} if record.stop_at is None else {"stop_at": record.stop_at, "higher_is_better": record.higher_is_better}),
    )
    for member in members:
        task.put("member", member.node_id, value={"public_key": member.public_key})


def _require_repairable(parent: TaskState, round_id: int, record: records.Task) -> None:
    if records.Task.model_validate(parent.get("task")["fields"]).terms != record.terms:
        raise Refusal("wrong-base", "a repair keeps its parent's owner, model and rules")
    if parent.get("round", round_id + 1) is None:
        raise Refusal("future-round", f"round {round_id} of {parent.task_id} has not closed")
    parent.prefetch(*(("member", member.node_id) for member in record.members))
    for member in record.members:
        if parent.get("member", member.node_id) != {"public_key": member.public_key}:
            raise Refusal("not-a-member", f"{member.node_id} has not that key in {parent.task_id}. Admit it later.")


def admit(task: TaskState, record: records.Admission, transaction: Transaction) -> None:
    _require_next_change(task, record)
    member = record.member
    if task.get("member", member.node_id) is not None:
        raise Refusal("conflict", f"the name {member.node_id} is taken in this task")
    task.put("member", member.node_id, value={"public_key": member.public_key})
    task.put("change", record.sequence, value=transaction.envelope)


def remove(task: TaskState, record: records.Removal, transaction: Transaction) -> None:
    _require_next_change(task, record)
    if record.member_id == record.node_id or task.get("member", record.member_id) is None:
        raise Refusal("not-a-member", f"{record.member_id} is not a client of this task")
    if task.get("leaving", record.member_id):
        raise Refusal("conflict", f"{record.member_id} was removed already")
    task.put("leaving", record.member_id, value=record.sequence)
    task.put("change", record.sequence, value=transaction.envelope)


def _require_next_change(task: TaskState, record: records.MembershipChange) -> None:
    task.require_owner(record.node_id)
    _require_unfinished(task)
    if task.get("change", record.sequence) is not None:
        raise Refusal("conflict", f"membership change {record.sequence} exists already")
    if record.sequence > 1 and task.get("change", record.sequence - 1) is None:
        raise Refusal("stale-membership", f"membership change {record.sequence - 1} does not exist")


def join(task: TaskState, record: records.Join, transaction: Transaction) -> None:
    _require_unfinished(task)
    if record.task_tx_id != task.rules["tx_id"]:
        raise Refusal("wrong-base", f"{record.node_id} agreed to another version of this task")
    if task.get("join", record.node_id) is not None:
        raise Refusal("conflict", f"{record.node_id} has joined already, with other values")
    if record.num_samples > task.rules["max_samples"]:
        raise Refusal(
            "too-many-samples",
            f"{record.node_id} claims {record.num_samples} samples; the task allows {task.rules['max_samples']}",
        )
    task.put("join", record.node_id, value=transaction.envelope)


def finish(task: TaskState, record: records.Finish, transaction: Transaction) -> None:
    task.require_owner(record.node_id)
    _require_unfinished(task)
    last = task.get("round", record.round_id)
    if last is None or not last["final"] or last["sha256"] != record.sha256:
        raise Refusal("wrong-base", "a task ends on a global model that has no cohort")
    rules = task.rules
    stop_rule_is_met = {
        "rounds": record.round_id > rules["rounds"],
        "accuracy": records.has_reached(record.accuracy, rules["stop_at_accuracy"]),
        "score": records.has_reached(record.score, rules.get("stop_at"), rules.get("higher_is_better", True)),
    }
    if not stop_rule_is_met[record.reason]:
        raise Refusal("stop-rule", f"the task's stop rule on {record.reason} is not met")
    task.put("finish", value=transaction.envelope)


def _require_unfinished(task: TaskState) -> None:
    if task.get("finish") is not None:
        raise Refusal("finished", f"task {task.task_id} has finished")
