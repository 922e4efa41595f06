"""What an honest server does with a round's records. The audit runs the same code to hold it to that."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from fedwitness.chaincode.records import (
    MAX_NUMBER,
    FileRef,
    LocalModel,
    MaskKey,
    MetadataFault,
    ModelRecord,
    Task,
    Tensor,
    has_reached,
)

from .algorithms.secure.encoding import Layout
from .weights import UnusableModel, size_limit

AVERAGED_FIELDS = ("training_accuracy", "test_accuracy", "training_loss")


def fault_in_metadata(record: LocalModel | MaskKey, task: Task) -> MetadataFault | None:
    """Return why the server does not even fetch this model, if it does not."""
    if record.num_samples < task.min_samples:
        return "too-few-samples"
    return "too-large" if isinstance(record, LocalModel) and is_too_large(record, task) else None


def is_too_large(record: ModelRecord, task: Task) -> bool:
    payload_size = record.payload.size if record.payload else 0
    return record.size > task.max_model_size or payload_size > size_limit(payload_tensors(task, record.role))


def largest_file(task: Task) -> int:
    """Return the size that no usable file of a client exceeds."""
    if task.secure:
        return Layout(task).largest_vector
    return max(task.max_model_size, size_limit(payload_tensors(task, "local")))


def payload_tensors(task: Task, role: str) -> list[Tensor]:
    """Return the tensors that go beside a `global` or a `local` model."""
    if not task.payloads:
        return []
    return task.payloads.server if role == "global" else task.payloads.client


def files_of(record: ModelRecord, task: Task) -> Iterator[tuple[FileRef, list[Tensor]]]:
    """Yield a record's files, each with the tensors that it must hold: first the model, then any payload.

    Whoever checks them in this order finds the same first fault as the server did. After the model, it raises
    `UnusableModel` if the record lacks a payload that the task asks for, or has one that it does not.
    """
    yield FileRef(sha256=record.sha256, size=record.size), task.model.tensors
    tensors = payload_tensors(task, record.role)
    if bool(tensors) != bool(record.payload):
        raise UnusableModel("wrong-shape", "its payload is missing, or the task has none")
    if record.payload:
        yield record.payload, tensors


def publishable(figure: float | None) -> float | None:
    """Return the figure, or None if it has diverged and so has no place in a record."""
    return figure if figure is not None and abs(figure) <= MAX_NUMBER else None


def met_stop_rule(task: Task, accuracy: float | None, own_metric: float | None) -> Literal["accuracy", "score"] | None:
    """Return the stop rule that a model with these figures meets, if any."""
    if has_reached(accuracy, task.stop_at_accuracy):
        return "accuracy"
    return "score" if has_reached(own_metric, task.stop_at, task.higher_is_better) else None


def summarise(included: Sequence[LocalModel]) -> dict[str, Any]:
    """Return the sample count, and each reported figure weighted by samples over the records that give it."""
    summary: dict[str, Any] = {"num_samples": sum(record.num_samples for record in included)}
    for name in AVERAGED_FIELDS:
        given = [(value, r.num_samples) for r in included if (value := getattr(r, name)) is not None]
        total = sum(count for _, count in given)
        # fsum rounds once, so every Python version and CPU gives the same figure.
        mean = math.fsum(value * count for value, count in given) / total if total else None
        summary[name] = None if mean is None else max(-MAX_NUMBER, min(mean, MAX_NUMBER))
    return summary


def median_accuracy(usable: Sequence[LocalModel], task: Task) -> float | None:
    """Return the lower median of the claimed test accuracies. A lone claim counts only in a task of one client."""
    claims = [record.test_accuracy for record in usable if record.test_accuracy is not None]
    if task.rules_version == 1 or len(claims) < (1 if len(task.members) == 1 else 2):
        return None
    return statistics.median_low(claims)
