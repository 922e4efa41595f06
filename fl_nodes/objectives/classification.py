"""One class for each sample."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..data.encoding import encoding_of
from ..data.samples import DataSet
from ..data.tables.class_labels import Label, class_labels, class_of
from .base import Array, Objective, OutputSpec, Predictions
from .detection import DIRECTIONS, Decisions, detection_metrics


class _Parameters:
    """Shows a scenario the parameters of a class with no `__init__` of its own.

    The default of `positive` is no value that a file can hold, so a stored scenario has the key only if it was given.
    """

    def __get__(self, instance: object, owner: type["Classification"]) -> inspect.Signature | None:
        if owner.__init__ is not Classification.__init__:
            return None
        keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        metric = keyword("metric", default=owner.metric, annotation=str)
        return inspect.Signature([metric, keyword("positive", default=..., annotation=Label | None)])


class Classification(Objective):
    """One class for each sample, trained with cross-entropy. Of two, `positive` is the positive one's label.

    By default, that is class 1. With more classes, auc, f1, sensitivity and specificity are macro averages of each
    class against the rest.
    """

    metric = "accuracy"
    directions: ClassVar[Mapping[str, bool]] = {"accuracy": True, "loss": False, **DIRECTIONS}
    positive: Label | None = None
    _checked_positive: int | None = None

    __signature__ = _Parameters()

    def __init__(self, metric: str | None = None, positive: Label | None = None) -> None:
        super().__init__(metric)
        if positive is not None:
            self.positive = positive

    def check(self, data: DataSet) -> None:
        super().check(data)
        object.__setattr__(self, "_checked_positive", self._positive_class(data))  # A subclass may be frozen.

    def positive_label(self, data: DataSet) -> str | None:
        """Return the label of the positive class, or None if there are more than two classes."""
        number = self._positive_class(data)
        return class_labels(encoding_of(data))[number] if data.classes == 2 else None

    def _positive_class(self, data: DataSet) -> int:
        if self.positive is None:
            return 1
        if data.classes != 2:
            raise ValueError(f"positive needs two classes, and the data has {data.classes}. Remove it")
        if (number := class_of(self.positive, encoding := encoding_of(data))) is None:
            labels = " or ".join(f"{label!r:.80}" for label in class_labels(encoding))
            raise ValueError(f"positive must be a label of the data, {labels}, not {self.positive!r:.80}")
        return number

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
        positive = 1 if self.positive is None else self._checked_positive
        if positive is None:
            raise ValueError("with positive, its `check` must call super().check(data)")
        return detection_metrics(predictions, partial(_one_against_the_rest, positive))


def accuracy_and_cross_entropy(logits: Array, labels: Array) -> dict[str, Array]:
    """Return for each row whether its highest logit is the label's, and its loss."""
    with np.errstate(all="ignore"):
        highest = logits.max(axis=1, keepdims=True)
        shifted = logits - highest
        losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]
    # argmax takes a NaN for the highest score, which would be right now and then.
    return {"accuracy": (logits.argmax(axis=1) == labels) & ~np.isnan(highest[:, 0]), "loss": losses}


def _one_against_the_rest(positive: int, outputs: Array, labels: Array) -> Decisions:
    """Rank by log-odds or log-probabilities, which still differ where probabilities would round to 1."""
    scores, predicted, rows = outputs.astype(np.float64), outputs.argmax(axis=1), np.arange(len(labels))
    with np.errstate(all="ignore"):
        if scores.shape[1] == 2:
            classes, scores = np.array([positive]), scores[:, [positive]] - scores[:, [1 - positive]]
        else:
            classes = np.arange(scores.shape[1])
            scores -= scores[rows, predicted][:, None]
            others = np.exp(scores)
            others[rows, predicted] = 0
            scores -= np.log1p(others.sum(axis=1, keepdims=True))
    return Decisions(scores, predicted[:, None] == classes, labels[:, None] == classes)
