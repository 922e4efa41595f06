"""Reduces an update to the few numbers by which localisation tells faulty ones from the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..weights import precision_of
from .base import Vector

_HEADING_VALUES = 1024


@dataclass(frozen=True)
class Trace:
    """The summary of one update. Only a classifier's has a `step`, a `separation` and a `heading`.

    `length` is that of the whole update, and `step` that of its part in the output layer.
    `separation` is the share of that step which went into parting the classes' rows, from -1 to 1. `buffers` is the
    norm of the model's floating-point buffers, where those are known. `heading` is a sample of the update, as a
    unit vector. `moved` is what `values_moved` gives.
    """

    length: float
    step: float = 0.0
    separation: float | None = None
    buffers: float = 0.0
    heading: Vector | None = field(default=None, compare=False, repr=False)
    moved: float = math.inf


def rounding_error(tensors: Sequence[Tensor], origin: Vector) -> float:
    """Return the usual length of the error that storing a model near `origin` in its dtypes adds to an update."""
    trained = [tensor for tensor in tensors if not tensor.buffer]
    parts = np.split(origin, np.cumsum([math.prod(tensor.shape) for tensor in trained], dtype=int)[:-1])
    with np.errstate(all="ignore"):
        gaps = [precision_of(t.dtype) * _length(part) for t, part in zip(trained, parts, strict=False)]
    error = math.hypot(*gaps) / math.sqrt(12)  # The deviation of an error that is uniform over one gap.
    return error if math.isfinite(error) else 0.0


def values_moved(update: Vector, length: float, rounding: float) -> float:
    """Return how many values an update changes if it is shorter than the `rounding` error, and else infinity."""
    return int(np.count_nonzero(update)) if length < rounding else math.inf


def output_layer(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return the last trained tensor that is no vector."""
    return next((tensor for tensor in reversed(tensors) if len(tensor.shape) > 1 and not tensor.buffer), None)


def output_count(tensors: Sequence[Tensor]) -> int | None:
    """Return the number of outputs of the `output_layer`, if there is one."""
    layer = output_layer(tensors)
    return layer.shape[-1 if _has_classes_last(layer, tensors) else 0] if layer else None


def _has_classes_last(layer: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Keras has the classes last, and PyTorch first. A bias says which."""
    bias = next((tensor.shape for tensor in tensors[tensors.index(layer) + 1 :] if not tensor.buffer), None)
    return layer.name.endswith("kernel") or bias == layer.shape[-1:] != layer.shape[:1]


class Tracer:
    """Traces the updates of one round. `origin` is the global model as a vector.

    Without `has_classes`, no layer is taken for a classifier's, and a trace is only a length. `rounding` is the
    model's `rounding_error`.
    """

    def __init__(
        self, tensors: Sequence[Tensor], origin: Vector, has_classes: bool = True, rounding: float = 0.0
    ) -> None:
        self._rounding = rounding
        trained, self._start, self._shape = [tensor for tensor in tensors if not tensor.buffer], 0, [1, 0]
        self._has_classes_last = False
        if has_classes and (layer := output_layer(trained)) and math.prod(layer.shape):
            place = trained.index(layer)
            self._start, self._shape = sum(math.prod(tensor.shape) for tensor in trained[:place]), layer.shape
            self._has_classes_last = _has_classes_last(layer, trained)
        self._rows = self._centred(origin)
        # From NumPy's frozen sampler, so that an auditor with another NumPy draws the same.
        is_small = len(origin) <= _HEADING_VALUES
        self._places = slice(None) if is_small else np.random.RandomState(0).randint(len(origin), size=_HEADING_VALUES)
        #: The output layer's size.
        self.outputs, self.inputs = self._rows.shape

    def __call__(self, update: Vector) -> Trace:
        with np.errstate(all="ignore"):
            length, step = _length(update), self._centred(update)
            size = np.linalg.norm(step)
            separation = float((np.linalg.norm(self._rows + step) - np.linalg.norm(self._rows)) / size)
            # At fixed random places, since an even stride could fall on one input of every unit.
            sample = update[self._places].astype(np.float64)
            heading = sample / np.linalg.norm(sample)
        moved = values_moved(update, length, self._rounding)
        if not math.isfinite(separation):
            return Trace(length, moved=moved)
        return Trace(
            length, float(size), separation, heading=heading if np.isfinite(heading).all() else None, moved=moved
        )

    def _centred(self, vector: Vector) -> Vector:
        """Return each class's row less their mean, which no prediction depends on. One logit is left as it is."""
        layer = vector[self._start : self._start + math.prod(self._shape)].astype(np.float64).reshape(self._shape)
        rows = layer.reshape(-1, self._shape[-1]).T if self._has_classes_last else layer.reshape(self._shape[0], -1)
        centred: Vector = rows - rows.mean(axis=0) if len(rows) > 1 else rows
        return centred


def median_and_deviation(values: Sequence[float] | Vector) -> tuple[float, float]:
    """Return the median, and the standard deviation as the median absolute deviation estimates it."""
    median = float(np.median(values))
    return median, 1.4826 * float(np.median(np.abs(np.subtract(values, median))))


def _length(vector: Vector) -> float:
    return math.sqrt(np.einsum("i,i", vector, vector, dtype=np.float64))
