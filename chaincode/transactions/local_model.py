"""`metadataPublish` with the role `local`: a client publishes the model that it trained in a round."""

from typing import Any, Literal

from ..fields import Accuracy, Number, SampleCount, optional
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import RecordType, Transaction
from .round_record import (
    ModelRecord,
    Provenance,
    answer_keys,
    require_joined_with,
    require_may_answer,
    require_named_by_digest,
    store_in_round,
)


class LocalModel(ModelRecord):
    """A client's model. `base_accuracy` is that of the global model, on the client's test samples."""

    role: Literal["local"]
    base_accuracy: Accuracy | None
    #: Where the objective's own metric is not accuracy: its value on the client's test samples, before and after.
    base_score: Number | None = optional()
    test_score: Number | None = optional()
    provenance: Provenance | None = optional()
    #: How many held-out rows it offers for scoring the model that this round gives.
    held_out: SampleCount = optional(0)


class LocalModelType(RecordType[LocalModel]):
    """Reads no other client's keys, so that clients never conflict. Writes the signer's `record`."""

    method = "metadataPublish"
    schema = LocalModel

    def matches(self, fields: dict[str, Any]) -> bool:
        """Match an unknown role too, which the schema then refuses by name."""
        return fields.get("role") != "global"

    def keys_read(self, record: LocalModel) -> list[Parts]:
        return answer_keys(record.round_id, record.node_id)

    def apply(self, task: TaskState, record: LocalModel, transaction: Transaction) -> None:
        require_named_by_digest(record)
        if "secure" in task.rules:
            raise Refusal("malformed", "under secure aggregation, a client publishes a key and no model")
        opened = require_may_answer(task, record.round_id, record.node_id)
        if record.base_sha256 != opened["sha256"]:
            raise Refusal("wrong-base", f"the base is not the global model of round {record.round_id}")
        require_joined_with(task, record.node_id, record.num_samples, record.round_id, record.provenance)
        store_in_round(task, record.round_id, transaction)
