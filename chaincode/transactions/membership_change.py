"""What admissions, removals and changes of keys share: the owner numbers them in one sequence."""

from typing import Annotated

from pydantic import Field

from ..fields import MAX_MEMBERS
from ..refusal import Refusal
from ..state import TaskState
from .base import Record


class MembershipChange(Record):
    """An admission, a removal or a change of key. `sequence` counts a task's changes from 1."""

    sequence: Annotated[int, Field(ge=1, le=2 * MAX_MEMBERS)]


def require_next_change(task: TaskState, record: MembershipChange) -> None:
    """Require that the owner signed this change, in an unfinished task, with the next number in the sequence."""
    task.require_owner(record.node_id)
    task.require_unfinished()
    require_next_sequence(task, record)


def require_next_sequence(task: TaskState, record: MembershipChange) -> None:
    """Require that the owner signed this change, with the next number in the sequence."""
    task.require_owner(record.node_id)
    if task.get("change", record.sequence) is not None:
        raise Refusal("conflict", f"membership change {record.sequence} exists already")
    if record.sequence > 1 and task.get("change", record.sequence - 1) is None:
        raise Refusal("stale-membership", f"membership change {record.sequence - 1} does not exist")
