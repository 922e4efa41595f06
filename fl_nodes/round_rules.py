"""What an honest server does with a round's records. The audit runs the same code to hold it to that."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from fedwitness.chaincode.records import MAX_NUMBER, LocalModel, MetadataFault, Task

AVERAGED_FIELDS = ("training_accuracy", "test_accuracy", "training_loss")


def fault_in_metadata(record: LocalModel, task: Task) -> MetadataFault | None:
    if record.num_samples < task.min_samples:
        return "too-few-samples"
    if record.size > task.max_model_size:
        return "too-large"
    return None


def summarise(included: Sequence[LocalModel]) -> dict[str, Any]:
    """The sample count, and each reported figure weighted by samples over the records that give it."""
    summary: dict[str, Any] = {"num_samples": sum(record.num_samples for record in included)}
    for name in AVERAGED_FIELDS:
        given = [(value, r.num_samples) for r in included if (value := getattr(r, name)) is not None]
        total = sum(count for _, count in given)
        # fsum rounds once, so every Python version and CPU gives the same figure.
        mean = math.fsum(value * count for value, count in given) / total if total else None
        summary[name] = None if mean is None else max(-MAX_NUMBER, min(mean, MAX_NUMBER))
    return summary


def median_accuracy(usable: Sequence[LocalModel], task: Task) -> float | None:
    """The lower median of the claimed test accuracies. One claim alone gives none, unless the task has one client."""
    claims = [record.test_accuracy for record in usable if record.test_accuracy is not None]
    if task.rules_version == 1 or len(claims) < (1 if len(task.members) == 1 else 2):
        return None
    return statistics.median_low(claims)
