"""Silos read their data apart. This makes an input, and a class number, mean the same in all of them."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..errors import BadSetting

MOST_DEVIATIONS = 100


def as_the_task_reads_it(data: DataSet, model: records.ModelSpec) -> DataSet:
    """Scaled as the server's is, with the server's classes."""
    own, task = encoding_of(data), model.encoding
    if task is None:
        raise BadSetting("", "the task does not say how its data is encoded, so it was not made for silos")
    for ours, theirs in zip_longest(own.meaning, task.meaning, fillvalue="nothing"):
        if ours != theirs:
            raise BadSetting(
                "data",
                f"it has {ours!r} where the task has {theirs!r}. Every silo needs the same columns in the same order, "
                "and the same values. For a table, list those under data.values.",
            )
    if list(data.input_shape) != model.input_shape or len(own.feature_mean) != len(task.feature_mean):
        raise BadSetting(
            "data", f"its inputs have the shape {list(data.input_shape)}, and the task's {model.input_shape}"
        )
    if (highest := max(data.train.y.max(), data.test.y.max())) >= task.classes:
        raise BadSetting("data", f"it has the class {highest}, and the task has 0 to {task.classes - 1}")

    def rescaled(samples: Samples) -> Samples:
        if (own.feature_mean, own.feature_std) == (task.feature_mean, task.feature_std):
            return samples
        raw = samples.x.reshape(len(samples), -1) * np.array(own.feature_std) + own.feature_mean
        x = (raw - task.feature_mean) / task.feature_std
        for n in np.flatnonzero(np.abs(x).mean(axis=0) > MOST_DEVIATIONS)[:1]:
            feature = own.meaning[n] if own.meaning else f"feature {n}"
            problem = f"{feature} lies over {MOST_DEVIATIONS} of the server's deviations from the server's mean"
            raise BadSetting("data", f"on average, {problem}. Is it in another unit?")
        return Samples(x.astype(np.float32).reshape(samples.x.shape), samples.y, samples.groups)

    train, test = rescaled(data.train), rescaled(data.test)
    return replace(data, train=train, test=test, classes=task.classes, mean=model.input_mean, std=model.input_std)
