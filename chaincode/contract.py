"""Runs a transaction against a ledger's state, by the rule of its type of record."""

from typing import Any

from .refusal import Refusal
from .state import State, TaskState
from .task_ids import series_of, survey_id
from .transactions import RECORD_TYPES
from .transactions.base import Transaction
from .transactions.survey import require_same_kind

_TYPE_OF = {record_type.schema: record_type for record_type in RECORD_TYPES}


def submit(state: State, transaction: Transaction, private: Any = None) -> bool:
    """Run a new transaction with its private data. Return False if it had been applied already."""
    record = transaction.record
    private_writes = _TYPE_OF[type(record)].read_private(record, private)
    if not apply(state, transaction):
        return False
    for key, value in private_writes.items():
        TaskState(state, record.task_id).put_private(*key, value=value)
    return True


def apply(state: State, transaction: Transaction) -> bool:
    """Run the public part of `submit`, which is all that a replay from blocks can run."""
    record = transaction.record
    record_type, task = _TYPE_OF[type(record)], TaskState(state, record.task_id)
    record_type.authenticate(task, record, transaction)
    require_same_kind(task, record)
    if has_applied(state, transaction):
        return False
    record_type.authorise(task, transaction.signer)
    if task.get("rules") is None:
        _require_owner_of_series(task, transaction)
    record_type.apply(task, record, transaction)
    task.put("tx", transaction.tx_id, value=True)
    return True


def _require_owner_of_series(task: TaskState, transaction: Transaction) -> None:
    """Leave a series' ids to whoever began it. Its silos audit them all, so a stranger's task could halt them."""
    series = series_of(task.task_id)
    firsts = [task.of(first) for first in (survey_id(series, 1), series)]
    if begun := next((first for first in firsts if first.get("rules")), None):
        if begun.get("member", begun.rules["owner"])["public_key"] != transaction.signer.public_key:
            raise Refusal("not-the-owner", f"only the owner of {begun.task_id} may create {task.task_id}")
    elif all(first.task_id != task.task_id for first in firsts):
        raise Refusal("wrong-base", f"{task.task_id} cannot come before {series}")


def has_applied(state: State, transaction: Transaction) -> bool:
    """Whether the state holds this transaction already."""
    return bool(TaskState(state, transaction.record.task_id).get("tx", transaction.tx_id))
