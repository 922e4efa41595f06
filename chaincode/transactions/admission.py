"""`nodeAdmit`: the owner adds a client to a running task."""

from ..refusal import Refusal
from ..state import TaskState
from ..task_parts import Member
from .base import RecordType, Transaction
from .membership_change import MembershipChange, require_next_change


class Admission(MembershipChange):
    """Adds a client and pins its key. It can be sampled from the next round on."""

    member: Member


class AdmissionType(RecordType[Admission]):
    """Reads `finish`, `change`, and the client's `member` and `retired`. Writes `member` and `change`."""

    method = "nodeAdmit"
    schema = Admission

    def apply(self, task: TaskState, record: Admission, transaction: Transaction) -> None:
        require_next_change(task, record)
        member = record.member
        if task.get("member", member.node_id) is not None:
            raise Refusal("conflict", f"the name {member.node_id} is taken in this task")
        if task.get("retired", member.public_key):
            raise Refusal("conflict", "a key that was retired cannot come back")
        task.put("member", member.node_id, value={"public_key": member.public_key})
        task.put("change", record.sequence, value=transaction.envelope)
