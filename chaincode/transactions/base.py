"""The base of every record, and the interface that each type of record implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..fields import Name, Strict
from ..identity import Identity
from ..refusal import Refusal
from ..state import Parts, TaskState, membership_keys

Envelope = dict[str, Any]


class Record(Strict):
    """The fields that a node signs. `node_id` is always the signer."""

    task_id: Name
    node_id: Name


@dataclass(frozen=True)
class Transaction:
    """A well-formed record with a valid signature. The contract decides whether the signer may write it."""

    tx_id: str
    record: Record
    signer: Identity
    envelope: Envelope


R = TypeVar("R", bound=Record)


class RecordType(ABC, Generic[R]):
    """One type of record: its method, its schema, its rule and the keys that it reads.

    The contract calls `read_private` (not in a replay), `authenticate`, and then, unless the transaction
    was applied before, `authorise` and `apply`. Each raises `Refusal` to refuse the transaction.
    """

    method: str
    schema: type[R]

    def matches(self, fields: dict[str, Any]) -> bool:
        """Whether these unparsed fields are of this type. Of the types that share a method, exactly one must match."""
        return True

    def keys_read(self, record: R) -> list[Parts]:
        """Return the keys to fetch in one round trip before the rule runs. The rule reads any other singly.

        List only keys that the rule reads anyway when it accepts the record: on Fabric, each further key is
        one more cause of conflicts.
        """
        return []

    def read_private(self, record: R, private: Any) -> dict[Parts, Any]:
        """Validate the private data sent with the record, and return the private keys and values to write."""
        if private is not None:
            raise Refusal("malformed", "only nodeJoin and nodeMove take private data")
        return {}

    def authenticate(self, task: TaskState, record: R, transaction: Transaction) -> None:
        """Require that the task pins the signer's key. A removed member passes, so that its retry succeeds."""
        task.prefetch(("tx", transaction.tx_id), *membership_keys(record.node_id), *self.keys_read(record))
        task.require_pinned(transaction.signer)

    def authorise(self, task: TaskState, signer: Identity) -> None:
        """Require that the signer is still a member of the task."""
        task.require_member(signer)

    @abstractmethod
    def apply(self, task: TaskState, record: R, transaction: Transaction) -> None:
        """Check the record against the task's state, and only then write."""
