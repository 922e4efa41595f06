"""`nodeRemove`: the owner removes a client from a running task."""

from ..fields import Name
from ..refusal import Refusal
from ..state import TaskState
from .base import RecordType, Transaction
from .membership_change import MembershipChange, require_next_change


class Removal(MembershipChange):
    """Removes a client. It takes effect with the next global model."""

    member_id: Name


class RemovalType(RecordType[Removal]):
    """Reads `finish`, `change` and the client's `member` and `leaving`. Writes `leaving` and `change`."""

    method = "nodeRemove"
    schema = Removal

    def apply(self, task: TaskState, record: Removal, transaction: Transaction) -> None:
        require_next_change(task, record)
        if record.member_id == record.node_id or task.get("member", record.member_id) is None:
            raise Refusal("not-a-member", f"{record.member_id} is not a client of this task")
        if task.get("leaving", record.member_id):
            raise Refusal("conflict", f"{record.member_id} was removed already")
        task.put("leaving", record.member_id, value=record.sequence)
        task.put("change", record.sequence, value=transaction.envelope)
