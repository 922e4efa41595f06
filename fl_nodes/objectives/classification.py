"""One class for each sample."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ..data.samples import DataSet
from .base import Array, Objective, OutputSpec, Predictions
from .detection import DIRECTIONS, Decisions, detection_metrics


class Classification(Objective):
    """One class for each sample, trained with cross-entropy.

    Of two classes, class 1 is the positive one. With more, auc, f1, sensitivity and specificity are macro averages
    of each class against the rest.
    """

    metric = "accuracy"
    directions: ClassVar[Mapping[str, bool]] = {"accuracy": True, "loss": False, **DIRECTIONS}

    def loss(self, outputs: Any, targets: Any) -> Any:
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, targets)

    def keras_loss(self, outputs: Any, targets: Any) -> Any:
        from keras import ops

        return ops.mean(ops.sparse_categorical_crossentropy(targets, outputs, from_logits=True))

    def keras_accuracy(self, outputs: Any, targets: Any) -> Any:
        from keras import ops

        return ops.mean(ops.equal(ops.argmax(outputs, -1), ops.cast(targets, "int32")))

    def output_spec(self, data: DataSet) -> OutputSpec:
        return OutputSpec((data.classes,), ("softmax", "sigmoid"), allows_single=data.classes == 2)

    def sample_metrics(self, outputs: Array, targets: Array) -> dict[str, Array]:
        return accuracy_and_cross_entropy(outputs.astype(np.float64), targets)

    def summary_metrics(self, predictions: Predictions) -> dict[str, float | None]:
        return detection_metrics(predictions, _one_against_the_rest)


def accuracy_and_cross_entropy(logits: Array, labels: Array) -> dict[str, Array]:
    """Return for each row whether its highest logit is the label's, and its loss."""
    with np.errstate(all="ignore"):
        highest = logits.max(axis=1, keepdims=True)
        shifted = logits - highest
        losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]
    # argmax takes a NaN for the highest score, which would be right now and then.
    return {"accuracy": (logits.argmax(axis=1) == labels) & ~np.isnan(highest[:, 0]), "loss": losses}


def _one_against_the_rest(outputs: Array, labels: Array) -> Decisions:
    """Rank by log-odds or log-probabilities, which still differ where probabilities would round to 1."""
    scores, predicted, rows = outputs.astype(np.float64), outputs.argmax(axis=1), np.arange(len(labels))
    with np.errstate(all="ignore"):
        if scores.shape[1] == 2:
            classes, scores = np.array([1]), scores[:, 1:] - scores[:, :1]
        else:
            classes = np.arange(scores.shape[1])
            scores -= scores[rows, predicted][:, None]
            others = np.exp(scores)
            others[rows, predicted] = 0
            scores -= np.log1p(others.sum(axis=1, keepdims=True))
    return Decisions(scores, predicted[:, None] == classes, labels[:, None] == classes)
