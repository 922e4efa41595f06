"""`maskKey`: under secure aggregation, a client has trained, and offers its update for the round's sum."""

from typing import Annotated, Literal

from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field

from ..fields import Digest, Parameters, PublicKey, RoundId, SampleCount, optional
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import Record, RecordType, Transaction
from .round_record import Provenance, answer_keys, require_joined_with, require_may_answer, store_in_round

Figure = Literal["training_accuracy", "test_accuracy", "training_loss"]


class MaskKey(Record):
    """A client's answer in place of a model: a public key that it uses in this round alone, and its weight.

    The two transaction ids say what it was asked to do. Clients that were asked different things share no sum.
    """

    round_id: RoundId
    key: PublicKey
    #: The key for the shares of seeds, so that opening `key` opens none that it guards. By default, `key` serves.
    share_key: PublicKey | None = optional()
    task_tx_id: Digest
    global_tx_id: Digest
    num_samples: Annotated[SampleCount, Field(ge=1)]
    hyperparameters: Parameters
    #: The figures that it has. One is summed only if every client of the roster has it.
    figures: Annotated[list[Figure], Field(max_length=3)]
    provenance: Provenance | None = optional()
    #: How many held-out rows it offers for scoring the model that this round gives.
    held_out: SampleCount = optional(0)


class MaskKeyType(RecordType[MaskKey]):
    """Reads and writes the same keys as a local model, so that a client gives only one answer."""

    method = "maskKey"
    schema = MaskKey

    def keys_read(self, record: MaskKey) -> list[Parts]:
        return answer_keys(record.round_id, record.node_id)

    def apply(self, task: TaskState, record: MaskKey, transaction: Transaction) -> None:
        task.require_secure()
        try:
            for key in filter(None, (record.key, record.share_key)):
                read_point(key)
        except ValueError:
            raise Refusal("malformed", "the key is not a point of P-256") from None
        opened = require_may_answer(task, record.round_id, record.node_id)
        if (record.task_tx_id, record.global_tx_id) != (task.rules["tx_id"], opened["tx_id"]):
            raise Refusal("wrong-base", f"it answers another task or record than that of round {record.round_id}")
        require_joined_with(task, record.node_id, record.num_samples, record.round_id, record.provenance)
        store_in_round(task, record.round_id, transaction)


def read_point(key: str) -> ec.EllipticCurvePublicKey:
    """Parse a `PublicKey`, or raise ValueError."""
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), bytes.fromhex(key))
