"""The next token at each place of a text."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..data.samples import DataSet, Samples
from ..data.targets import UNSCORED
from .base import Array, Objective, OutputSpec, Predictions
from .classification import accuracy_and_cross_entropy

_VALUES_AT_ONCE = 2**20


class NextToken(Objective):
    """The next token at each place of a text, trained with cross-entropy. Each metric is over all scored tokens."""

    targets = "tokens"
    metric = "perplexity"
    directions: ClassVar[Mapping[str, bool]] = {"perplexity": False, "loss": False, "accuracy": True}
    default_model = "lstm-lm"

    def loss(self, outputs: Any, targets: Any) -> Any:
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs.flatten(0, 1).float(), targets.flatten(), ignore_index=UNSCORED)

    def keras_loss(self, outputs: Any, targets: Any) -> Any:
        from keras import ops

        losses = ops.sparse_categorical_crossentropy(ops.maximum(targets, 0), outputs, from_logits=True)
        return _keras_mean(losses, targets)

    def keras_accuracy(self, outputs: Any, targets: Any) -> Any:
        from keras import ops

        return _keras_mean(ops.equal(ops.argmax(outputs, -1), ops.cast(targets, "int32")), targets)

    def check_model(self, predict: Callable[[Samples], Array], data: DataSet) -> None:
        """Refuse a model that can see the tokens that it is to predict."""
        first, half = data.train[:2], data.input_shape[0] // 2
        changed = first.x.astype(np.int64)
        changed[:, half:] = (changed[:, half:] + 1) % (len(data.vocabulary) or data.classes)
        with np.errstate(invalid="ignore"):
            moved = np.nan_to_num(np.abs(predict(Samples(changed, first.y)) - predict(first))).max(axis=(0, 2))
        # Rounding alone may move them a little, as in a mixture of experts.
        if half and moved[:half].max() > max(1e-6, 1e-3 * moved[half:].max()):
            raise ValueError(
                "the model's scores at one place depend on later tokens, so it could read its answers."
                " Use a causal model"
            )

    def output_spec(self, data: DataSet) -> OutputSpec:
        return OutputSpec((*data.input_shape, data.classes), ("softmax",))

    def count(self, targets: Array) -> int:
        return int((targets != UNSCORED).sum())

    def sample_metrics(self, outputs: Array, targets: Array) -> dict[str, Array]:
        logits, tokens = outputs.reshape(-1, outputs.shape[-1]), targets.ravel()
        scored, size = np.flatnonzero(tokens != UNSCORED), max(1, _VALUES_AT_ONCE // logits.shape[1])
        parts = [
            accuracy_and_cross_entropy(logits[places].astype(np.float32, copy=False), tokens[places])
            for places in np.split(scored, range(size, len(scored), size))
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def summary_metrics(self, predictions: Predictions) -> dict[str, float | None]:
        with np.errstate(over="ignore"):
            return {"perplexity": float(np.exp(predictions.means["loss"]))}


def _keras_mean(values: Any, targets: Any) -> Any:
    from keras import ops

    is_scored = ops.not_equal(targets, UNSCORED)
    return ops.sum(ops.where(is_scored, ops.cast(values, "float32"), 0.0)) / ops.sum(ops.cast(is_scored, "float32"))
