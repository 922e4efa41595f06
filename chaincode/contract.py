"""The entry to the transactions. Each rule checks first and writes last."""

from collections.abc import Callable
from typing import Any

from . import records, rounds, tasks
from .envelope import Transaction
from .refusal import Refusal, parse
from .state import State, TaskState, membership_keys

_RULES: dict[type[records.Record], Callable[[TaskState, Any, Transaction], None]] = {
    records.Task: tasks.create,
    records.Admission: tasks.admit,
    records.Removal: tasks.remove,
    records.Join: tasks.join,
    records.Finish: tasks.finish,
    records.GlobalModel: rounds.publish_global,
    records.LocalModel: rounds.publish_local,
    records.Decline: rounds.decline,
}


def submit(state: State, transaction: Transaction, private: Any = None) -> bool:
    """Run a new transaction with its private data. False means that it had been run already."""
    record = transaction.record
    if not isinstance(record, records.Join):
        if private is not None:
            raise Refusal("malformed", "only nodeJoin takes private data")
        return apply(state, transaction)
    address = parse(records.PrivateAddress, private).model_dump()
    if records.digest_of(address) != record.address_sha256:
        raise Refusal("malformed", "the address and salt do not hash to address_sha256")
    is_new = apply(state, transaction)
    if is_new:
        TaskState(state, record.task_id).put_address(record.node_id, address)
    return is_new


def apply(state: State, transaction: Transaction) -> bool:
    """The public part of `submit`: all that a replay from blocks can run."""
    record = transaction.record
    task = TaskState(state, record.task_id)
    if isinstance(record, records.Task):
        if record.public_key != transaction.signer.public_key:
            raise Refusal("wrong-signer", "the task names a key that did not sign it")
    else:
        task.prefetch(("tx", transaction.tx_id), *membership_keys(record.node_id), *rounds.keys_read_for(record))
        task.require_pinned(transaction.signer)
    if has_applied(state, transaction):
        return False
    if not isinstance(record, records.Task):
        task.require_member(transaction.signer)
    if isinstance(record, records.ModelRecord) and record.weights_file != records.weights_file(record.sha256):
        raise Refusal("malformed", "weights_file must be the digest followed by .safetensors")
    _RULES[type(record)](task, record, transaction)
    task.put("tx", transaction.tx_id, value=True)
    return True


def has_applied(state: State, transaction: Transaction) -> bool:
    return bool(TaskState(state, transaction.record.task_id).get("tx", transaction.tx_id))
