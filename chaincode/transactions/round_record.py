"""What the records of a round share: global models, local models and declines."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from ..fields import (
    MAX_MODEL_BYTES,
    Accuracy,
    Digest,
    FileRef,
    Number,
    Parameters,
    RoundId,
    Strict,
    Text,
    Whole,
    digest_of,
    optional,
    weights_file,
)
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import Record, Transaction


class ModelRecord(Record):
    """The metadata of a published model: its file's digest, the model that it started from, and its metrics."""

    round_id: RoundId
    role: Literal["global", "local"]
    num_samples: Annotated[Whole, Field(ge=0)]
    training_accuracy: Accuracy | None
    test_accuracy: Accuracy | None
    training_loss: Number | None
    hyperparameters: Parameters
    weights_file: Text
    sha256: Digest
    size: Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]
    base_sha256: Digest | None
    #: What the algorithm sends beside the model.
    payload: FileRef | None = optional()


class Provenance(Strict):
    """All that a client's training started from. It signs this, so that nobody can have it replayed on other terms."""

    commitment_sha256: Digest
    global_tx_id: Digest
    #: If it carries state from round to round: a digest of the earlier trainings that made this state.
    history_sha256: Digest | None = optional()
    #: For a silo that adds noise: how often it had trained on this global record before, each time with other noise.
    repeats: Annotated[int, Field(ge=0, le=1000)] | None = optional()


def require_named_by_digest(record: ModelRecord) -> None:
    """Require that the record names its file by its digest, so that the name cannot be a path."""
    if record.weights_file != weights_file(record.sha256):
        raise Refusal("malformed", "weights_file must be the digest followed by .safetensors")


def answer_keys(round_id: int, node_id: str) -> list[Parts]:
    """Return the keys that a client's answer reads, be it a local model or a decline."""
    return [
        ("join", node_id),
        ("round", round_id),
        ("seat", round_id, node_id),
        ("record", round_id, node_id),
        ("round", round_id + 1),
    ]


def require_may_answer(task: TaskState, round_id: int, node_id: str) -> dict[str, Any]:
    """Require that the round is open, and that the client is in its cohort and has not answered. Return `round/R`."""
    opened: dict[str, Any] | None = task.get("round", round_id)
    if opened is None:
        raise Refusal("future-round", f"round {round_id} has not opened")
    if not task.get("seat", round_id, node_id):
        raise Refusal("not-in-cohort", f"{node_id} is not in the cohort of round {round_id}")
    if task.get("record", round_id, node_id) is not None:
        raise Refusal("conflict", f"{node_id} has another record in round {round_id}")
    require_open(task, round_id)
    return opened


def require_open(task: TaskState, round_id: int) -> None:
    if (opened := task.get("round", round_id)) is None or opened["final"]:
        raise Refusal("future-round", f"round {round_id} has not opened")
    if task.get("round", round_id + 1) is not None:
        raise Refusal("closed-round", f"round {round_id} has closed")


def require_joined_with(
    task: TaskState, node_id: str, num_samples: int, round_id: int, provenance: Provenance | None
) -> None:
    """Require that the client has joined, or committed anew in time, with no fewer samples than it now claims."""
    if num_samples <= (joined_with := task.require_joined(node_id)["num_samples"]):
        return
    if task.rules.get("counts_by_round"):
        task.require_allowed_samples(node_id, num_samples)
        return
    later = provenance and task.get("commitment", node_id, provenance.commitment_sha256)
    if not (later and later["from_round"] <= round_id and num_samples <= later["num_samples"]):
        raise Refusal("too-many-samples", f"{node_id} claims {num_samples} samples but joined with {joined_with}")


def inputs_digest(tx_ids: Mapping[str, str]) -> str:
    """Return the digest of the answers that a server read, by client. It stops anyone from swapping one later."""
    return digest_of(dict(tx_ids))


def store_in_round(task: TaskState, round_id: int, transaction: Transaction) -> None:
    """Write a transaction as its signer's one record in this round."""
    value = {"tx_id": transaction.tx_id, "envelope": transaction.envelope}
    task.put("record", round_id, transaction.record.node_id, value=value)
