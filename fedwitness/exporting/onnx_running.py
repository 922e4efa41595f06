"""Runs an exported ONNX file with ONNX Runtime. Needs the extra `onnx`."""

import os
from typing import Any

import numpy as np

from ..errors import InputError
from ..extras import needing
from ..inference.inputs.raw import RawInputs
from ..inference.inputs.task_format import TaskFormat
from .runner import Outputs

INPUT = "x"
# Values in one call. The runtime holds every layer's outputs for a whole batch.
_BATCH_VALUES = 2**16
_FATAL_ONLY = 4


def input_dtype(task: TaskFormat) -> np.dtype[Any]:
    """Features are scaled in double precision, as in training."""
    return np.dtype(np.int64 if task.is_text else np.float64 if task.encoding.feature_mean else np.float32)


class OnnxRunner:
    """Gives what a `Runner` gives. The graph itself fills the gaps, encodes the categories and scales."""

    def __init__(self, content: bytes, task: TaskFormat) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when the library loads.
        with needing("onnx"):
            import onnxruntime

        onnxruntime.disable_telemetry_events()
        options, self._task = onnxruntime.SessionOptions(), task
        options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no class.
            raise InputError(f"ONNX Runtime cannot load the model: {error!s:.400}") from None

    def __call__(self, inputs: RawInputs, rows: slice) -> Outputs:
        task = self._task
        if task.columns and not (inputs.is_by_column or task.columns.are_features):
            raise InputError("the ONNX model takes a table's columns, and not an array of features. Give a CSV file.")
        x = np.ascontiguousarray(inputs.x[rows], input_dtype(task))
        names = ["prediction"] if task.targets == "numbers" else ["logits", "probabilities"]
        size = max(1, _BATCH_VALUES // x[0].size)
        try:
            batches = [self._session.run(names, {INPUT: x[start : start + size]}) for start in range(0, len(x), size)]
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {error!s:.400}") from None
        values, *probabilities = map(np.concatenate, zip(*batches, strict=True))
        return Outputs(values, probabilities[0] if probabilities else None)
