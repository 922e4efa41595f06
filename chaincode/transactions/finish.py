"""`taskFinish`: the owner ends a task, once one of its stop rules is met or a silo has withdrawn."""

from typing import Literal

from ..fields import Accuracy, Digest, Number, RoundId, optional
from ..refusal import Refusal
from ..state import TaskState
from .base import Record, RecordType, Transaction


class Finish(Record):
    """Names a task's final global model, and the stop rule that it met."""

    round_id: RoundId
    sha256: Digest
    reason: Literal["rounds", "accuracy", "score", "withdrawal"]
    accuracy: Accuracy | None
    #: The objective's own metric, in a task with `stop_at`.
    score: Number | None = optional()


class FinishType(RecordType[Finish]):
    """Reads `finish`, the last `round` and the first `withdrawal`. Writes `finish`."""

    method = "taskFinish"
    schema = Finish

    def apply(self, task: TaskState, record: Finish, transaction: Transaction) -> None:
        task.require_owner(record.node_id)
        task.require_unfinished()
        last = task.get("round", record.round_id)
        if last is None or not last["final"] or last["sha256"] != record.sha256:
            raise Refusal("wrong-base", "a task ends on a global model that has no cohort")
        rules = task.rules
        stop_rule_is_met = {
            "rounds": record.round_id > rules["rounds"],
            "accuracy": has_reached(record.accuracy, rules["stop_at_accuracy"]),
            "score": has_reached(record.score, rules.get("stop_at"), rules.get("higher_is_better", True)),
            "withdrawal": record.reason == "withdrawal" and task.get("withdrawal", 1),
        }
        if not stop_rule_is_met[record.reason]:
            raise Refusal("stop-rule", f"the task's stop rule on {record.reason} is not met")
        task.put("finish", value=transaction.envelope)


def has_reached(score: float | None, target: float | None, higher_is_better: bool = True) -> bool:
    """Whether `score` is at least as good as `target`. If either is missing, it is not."""
    if score is None or target is None:
        return False
    return score >= target if higher_is_better else score <= target
