"""Any number of labels for each sample."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ..data.samples import DataSet
from .base import Array, Objective, OutputSpec, Predictions
from .detection import DIRECTIONS, Decisions, detection_metrics


class MultiLabel(Objective):
    """A 0 or 1 for each label, trained with binary cross-entropy. A probability above one half predicts a label.

    Accuracy is the share of all labels that are right, and exact_match that of the samples with no label wrong. The
    other metrics are macro averages over the labels.
    """

    targets = "labels"
    metric = "f1"
    directions: ClassVar[Mapping[str, bool]] = {"accuracy": True, "loss": False, "exact_match": True, **DIRECTIONS}

    def loss(self, outputs: Any, targets: Any) -> Any:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs, targets.to(outputs.dtype))

    def keras_loss(self, outputs: Any, targets: Any) -> Any:
        from keras import ops

        return ops.mean(ops.softplus(outputs) - outputs * targets)

    def keras_accuracy(self, outputs: Any, targets: Any) -> Any:
        from keras import ops

        return ops.mean(ops.equal(outputs > 0, targets > 0))

    def output_spec(self, data: DataSet) -> OutputSpec:
        has_one_each = (data.train.y.sum(axis=1) == 1).all()
        return OutputSpec((data.classes,), ("sigmoid", "log-sigmoid"), refused=() if has_one_each else ("softmax",))

    def sample_metrics(self, outputs: Array, targets: Array) -> dict[str, Array]:
        logits = outputs.astype(np.float64)
        with np.errstate(all="ignore"):
            losses = np.logaddexp(0, np.where(targets > 0, -logits, logits))
        return {"accuracy": _are_right(logits, targets).mean(axis=1), "loss": losses.mean(axis=1)}

    def summary_metrics(self, predictions: Predictions) -> dict[str, float | None]:
        matches = np.concatenate([_are_right(logits, y).all(axis=1) for logits, y in predictions.blocks()])
        detected = detection_metrics(predictions, lambda logits, y: Decisions(logits, logits > 0, y > 0))
        return {**detected, "exact_match": float(matches.mean())}


def _are_right(logits: Array, targets: Array) -> Array:
    """NaN is never right."""
    return np.where(targets > 0, logits > 0, logits <= 0)
