"""`metadataPublish` with the role `local`: a client publishes the model that it trained in a round."""

from typing import Any, Literal

from ..fields import Accuracy, Number, optional
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import RecordType, Transaction
from .round_record import ModelRecord, answer_keys, require_may_answer, require_named_by_digest, store_in_round


class LocalModel(ModelRecord):
    """A client's model. `base_accuracy` is that of the global model, on the client's test samples."""

    role: Literal["local"]
    base_accuracy: Accuracy | None
    #: Where the objective's own metric is not accuracy: its value on the client's test samples, before and after.
    base_score: Number | None = optional()
    test_score: Number | None = optional()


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
        opened = require_may_answer(task, record.round_id, record.node_id)
        if record.base_sha256 != opened["sha256"]:
            raise Refusal("wrong-base", f"the base is not the global model of round {record.round_id}")
        joined_with = task.require_joined(record.node_id)["num_samples"]
        if record.num_samples > joined_with:
            raise Refusal(
                "too-many-samples",
                f"{record.node_id} claims {record.num_samples} samples but joined with {joined_with}",
            )
        store_in_round(task, record.round_id, transaction)
