"""`nodeJoin`: a member accepts a task, and gives its address as private data."""

from typing import Any

from ..fields import Digest, SampleCount, Strict, Text, digest_of, optional
from ..refusal import Refusal, parse
from ..state import Parts, TaskState
from .base import Record, RecordType, Transaction


class Join(Record):
    """A member's acceptance of one version of a task, with its number of samples and the digest of its address."""

    task_tx_id: Digest
    num_samples: SampleCount
    address_sha256: Digest
    #: A client's hiding commitment to its samples, seed, code and platform.
    commitment_sha256: Digest | None = optional()


class PrivateAddress(Strict):
    """A member's address and a salt. It is sent beside a join, and kept out of the blocks."""

    address: Text
    salt: Digest


def read_address(private: Any, address_sha256: str) -> dict[str, Any]:
    """Validate an address and its salt against the digest that their node signed."""
    address = parse(PrivateAddress, private).model_dump()
    if digest_of(address) != address_sha256:
        raise Refusal("malformed", "the address and salt do not hash to address_sha256")
    return address


class JoinType(RecordType[Join]):
    """Reads `finish` and the signer's `join`. Writes `join`, and the private `address`."""

    method = "nodeJoin"
    schema = Join

    def read_private(self, record: Join, private: Any) -> dict[Parts, Any]:
        return {("address", record.node_id): read_address(private, record.address_sha256)}

    def apply(self, task: TaskState, record: Join, transaction: Transaction) -> None:
        task.require_unfinished()
        if record.task_tx_id != task.rules["tx_id"]:
            raise Refusal("wrong-base", f"{record.node_id} agreed to another version of this task")
        if task.get("join", record.node_id) is not None:
            raise Refusal("conflict", f"{record.node_id} has joined already, with other values")
        task.require_allowed_samples(record.node_id, record.num_samples)
        task.put("join", record.node_id, value=transaction.envelope)
