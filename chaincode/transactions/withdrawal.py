"""`nodeWithdraw`: a silo takes back all that it has added to a consortium's model."""

from typing import Annotated

from pydantic import Field

from ..fields import MAX_MEMBERS, Name
from ..identity import Identity
from ..refusal import Refusal
from ..state import TaskState
from .base import Envelope, Record, RecordType, Transaction


class Withdrawal(Record):
    """Withdraws the silo `member_id`. That silo signs it, or the owner. `sequence` counts a task's from 1."""

    member_id: Name
    sequence: Annotated[int, Field(ge=1, le=2 * MAX_MEMBERS)]


class WithdrawalType(RecordType[Withdrawal]):
    """Reads `next`, `withdrawal` and `withdrawn`. Writes the last two. A finished task takes it too."""

    method = "nodeWithdraw"
    schema = Withdrawal

    def authorise(self, task: TaskState, signer: Identity) -> None:
        """Allow a member that was removed, since the model still holds what it added."""

    def apply(self, task: TaskState, record: Withdrawal, transaction: Transaction) -> None:
        if record.member_id != record.node_id:
            task.require_owner(record.node_id)
        if record.member_id == task.rules["owner"]:
            raise Refusal("malformed", "a task's owner cannot withdraw")
        if following := task.get("next"):
            raise Refusal("finished", f"{following} has followed task {task.task_id}")
        if record.member_id in task.rules.get("withdrawn", ()) or task.get("withdrawn", record.member_id):
            raise Refusal("conflict", f"{record.member_id} has withdrawn already")
        is_next = record.sequence == 1 or task.get("withdrawal", record.sequence - 1)
        if task.get("withdrawal", record.sequence) or not is_next:
            raise Refusal("stale-membership", f"the next withdrawal is not number {record.sequence}")
        task.put("withdrawn", record.member_id, value=True)
        task.put("withdrawal", record.sequence, value=transaction.envelope)


def withdrawals_in(task: TaskState) -> list[Envelope]:
    """Return the task's signed withdrawals. It reads them one by one, since a transaction may not scan."""
    found: list[Envelope] = []
    while envelope := task.get("withdrawal", len(found) + 1):
        found.append(envelope)
    return found
