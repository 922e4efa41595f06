"""`roundDecline`: a client in the cohort says that it sends no model in this round."""

from ..fields import DeclineReason, RoundId
from ..state import Parts, TaskState
from .base import Record, RecordType, Transaction
from .round_record import answer_keys, require_may_answer, store_in_round


class Decline(Record):
    """A client's answer in place of a model, with its reason."""

    round_id: RoundId
    reason: DeclineReason


class DeclineType(RecordType[Decline]):
    """Reads and writes the same keys as a local model, so that a client gives only one of the two."""

    method = "roundDecline"
    schema = Decline

    def keys_read(self, record: Decline) -> list[Parts]:
        return answer_keys(record.round_id, record.node_id)

    def apply(self, task: TaskState, record: Decline, transaction: Transaction) -> None:
        require_may_answer(task, record.round_id, record.node_id)
        task.require_joined(record.node_id)
        store_in_round(task, record.round_id, transaction)
