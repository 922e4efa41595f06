"""One or more numbers for each sample."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ..data.samples import DataSet
from .base import Array, Objective, OutputSpec, Predictions


class Regression(Objective):
    """Numbers to predict, trained with the mean squared error on the standardised label.

    rmse and mae are in the label's own units, over all its columns together. r2 is the mean over the columns that vary.
    """

    targets = "numbers"
    metric = "rmse"
    directions: ClassVar[Mapping[str, bool]] = {"rmse": False, "mae": False, "r2": True, "loss": False}

    def loss(self, outputs: Any, targets: Any) -> Any:
        return (outputs - targets).square().mean()

    def keras_loss(self, outputs: Any, targets: Any) -> Any:
        from keras import ops

        return ops.mean(ops.square(outputs - targets))

    def output_spec(self, data: DataSet) -> OutputSpec:
        has_negatives = (data.train.y.min(axis=0) < data.target_mean).any()
        return OutputSpec((data.classes,), refused=("softmax", "sigmoid") if has_negatives else ())

    def encode(self, y: Array, data: DataSet) -> Array:
        return np.asarray((y - np.asarray(data.target_mean)) / np.asarray(data.target_std), np.float32)

    def decode(self, outputs: Array, data: DataSet) -> Array:
        return np.asarray(outputs.astype(np.float64) * np.asarray(data.target_std) + np.asarray(data.target_mean))

    def sample_metrics(self, outputs: Array, targets: Array) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            return {"loss": np.square(outputs.astype(np.float64) - targets).mean(axis=1)}

    def summary_metrics(self, predictions: Predictions) -> dict[str, float | None]:
        predicted, y = map(np.concatenate, zip(*predictions.blocks(), strict=True))
        # Not by the variance, which rounding makes more than 0 for a constant such as 0.1.
        varies = (y != y[0]).any(axis=0)
        with np.errstate(all="ignore"):
            squared = np.square(predicted - y).mean(axis=0)
            return {
                "rmse": float(np.sqrt(squared.mean())),
                "mae": float(np.abs(predicted - y).mean()),
                "r2": float(1 - (squared / y.var(axis=0))[varies].mean()) if varies.any() else None,
            }
