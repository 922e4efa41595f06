"""`nodeMove`: a member that has joined gives its address anew, as private data."""

from typing import Annotated, Any

from pydantic import Field

from ..fields import MAX_ROUNDS, Digest
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import Record, RecordType, Transaction
from .join import read_address


class AddressChange(Record):
    """The digest of a member's address from now on. `sequence` counts that member's changes from 1."""

    sequence: Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    address_sha256: Digest


class AddressChangeType(RecordType[AddressChange]):
    """Reads the signer's `join` and `moves`. Writes `moves`, and a private `address`.

    A finished task takes it too, since its members may still fetch the final model.
    """

    method = "nodeMove"
    schema = AddressChange

    def read_private(self, record: AddressChange, private: Any) -> dict[Parts, Any]:
        return {("address", record.node_id, record.sequence): read_address(private, record.address_sha256)}

    def apply(self, task: TaskState, record: AddressChange, transaction: Transaction) -> None:
        task.require_joined(record.node_id)
        if record.sequence != (due := task.moves_of(record.node_id) + 1):
            raise Refusal("conflict", f"the next change of address of {record.node_id} is number {due}")
        task.put("moves", record.node_id, value=record.sequence)
