"""Tells a round's faulty updates from the rest, from the weights alone and with no count of them.

`fedwitness localize`, the audit and `quarantine` all run this.

Training on right labels drives the classes' rows of the output layer apart. Wrong labels pull them together, whichever
classes a client holds and however many steps it takes. That is the first signal, and an update's length the second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.chaincode.records import MAX_ROUNDS, Tensor

from .base import Defense, RuleContext, Updates, Vector, require

LEAST_CLIENTS = 3
MAX_SCORE = 100.0
# How far below the median a separation may lie: so many deviations, but no more than the cap.
_DEVIATIONS, _SEPARATION_CAP = 4.0, 0.35
# The least deviation, and what is added for a round of n, over n. A few clients may agree by chance.
_LEAST_DEVIATION, _FEW_CLIENTS = 0.02, 0.25
# The same for the logarithm of a length above the median, within these bounds; and the bound below it.
_LENGTH_DEVIATIONS, _LONG, _SHORT = 5.0, (math.log(1.8), math.log(4)), math.log(10)
# In an output layer with fewer, an honest step of mere noise may point any way.
_LEAST_DIRECTIONS = 64


@dataclass(frozen=True)
class Trace:
    """`separation` is the share of the output layer's step that went into parting its rows, from -1 to 1."""

    length: float
    separation: float | None


@dataclass(frozen=True)
class Verdict:
    """The score is the worse signal's distance from the median, as a multiple of what is allowed."""

    score: float
    reason: str

    @property
    def is_faulty(self) -> bool:
        return self.score > 1


def output_layer(tensors: Sequence[Tensor]) -> Tensor | None:
    """The last trained tensor that is no vector."""
    return next((tensor for tensor in reversed(tensors) if len(tensor.shape) > 1 and not tensor.buffer), None)


class Tracer:
    """Reduces each update of a round to two numbers. `origin` is the global model as a vector."""

    def __init__(self, tensors: Sequence[Tensor], origin: Vector) -> None:
        trained, self._start, self._shape = [tensor for tensor in tensors if not tensor.buffer], 0, [1, 0]
        self._has_classes_last = False
        if (layer := output_layer(trained)) and math.prod(layer.shape):
            place = trained.index(layer)
            self._start, self._shape = sum(math.prod(tensor.shape) for tensor in trained[:place]), layer.shape
            # Keras has the classes last, and PyTorch first. A bias says which.
            bias = next((tensor.shape for tensor in trained[place + 1 :]), None)
            self._has_classes_last = layer.name.endswith("kernel") or bias == layer.shape[-1:] != layer.shape[:1]
        self._rows = self._centred(origin)

    def __call__(self, update: Vector) -> Trace:
        with np.errstate(all="ignore"):
            length, step = math.sqrt(np.einsum("i,i", update, update, dtype=np.float64)), self._centred(update)
            separation = float((np.linalg.norm(self._rows + step) - np.linalg.norm(self._rows)) / np.linalg.norm(step))
        tells = math.isfinite(separation) and step.size - step.shape[1] >= _LEAST_DIRECTIONS
        return Trace(length, separation if tells else None)

    def _centred(self, vector: Vector) -> Vector:
        """A row for each class, less their mean, which no prediction depends on."""
        layer = vector[self._start : self._start + math.prod(self._shape)].astype(np.float64).reshape(self._shape)
        rows = layer.reshape(-1, self._shape[-1]).T if self._has_classes_last else layer.reshape(self._shape[0], -1)
        centred: Vector = rows - rows.mean(axis=0)
        return centred


def judge(traces: Sequence[Trace], samples: Sequence[int]) -> list[Verdict]:
    """A verdict for each of at least `LEAST_CLIENTS`, of which most must be sound."""
    verdicts = []
    for parting, length in zip(_by_separation(traces), _by_length(traces, samples), strict=True):
        worse, other = sorted([parting, length], key=lambda verdict: -verdict.score)
        reason = f"{worse.reason}; {other.reason}" if other.is_faulty else worse.reason
        verdicts.append(Verdict(min(max(0.0, worse.score), MAX_SCORE), reason))
    return verdicts


def _by_separation(traces: Sequence[Trace]) -> list[Verdict]:
    values = [trace.separation for trace in traces if trace.separation is not None]
    nothing = Verdict(-math.inf, "")
    if len(values) < LEAST_CLIENTS:
        return [nothing] * len(traces)
    usual, deviation = _median_and_deviation(values)
    allowed = min(_SEPARATION_CAP, _DEVIATIONS * math.hypot(deviation, _LEAST_DEVIATION, _FEW_CLIENTS / len(values)))

    def verdict(value: float) -> Verdict:
        does = "pulls the classes together" if value < 0 else "parts the classes"
        return Verdict((usual - value) / allowed, f"it {does}: {value:+.2f}, against a median of {usual:+.2f}")

    return [nothing if trace.separation is None else verdict(trace.separation) for trace in traces]


def _by_length(traces: Sequence[Trace], samples: Sequence[int]) -> list[Verdict]:
    """An honest length grows with the sample count, but at most in proportion, so either end is allowed.

    Only the usual count gives the usual batches. With another, a last batch of one sample can treble the length.
    """
    lengths = np.log(np.clip([trace.length for trace in traces], 1e-300, 1e300))
    sizes = np.log(np.maximum(samples, 1.0))
    usual, deviation = _median_and_deviation(lengths)
    for_usual, verdicts = float(np.clip(_LENGTH_DEVIATIONS * deviation, *_LONG)), []
    for trace, length, size in zip(traces, lengths - usual, sizes - np.median(sizes), strict=True):
        allowed = _LONG[1] if size else for_usual
        score = max((length - max(size, 0)) / allowed, (min(size, 0) - length) / _SHORT)
        told = f"{math.exp(min(length, 700)):.3g} times the median length" if trace.length else "empty"
        verdicts.append(Verdict(float(score), f"its update is {told}"))
    return verdicts


def _median_and_deviation(values: Sequence[float] | Vector) -> tuple[float, float]:
    median = float(np.median(values))
    return median, 1.4826 * float(np.median(np.abs(np.subtract(values, median))))


@dataclass(frozen=True)
class Quarantine(Defense):
    """Leaves out the clients that `fedwitness localize` would accuse, in that round and the next `rounds`."""

    robust = remembers = True
    rounds: Annotated[int, Field(ge=0, le=MAX_ROUNDS)] = 2
    filters = True

    def check(self, clients: int) -> None:
        require(clients >= LEAST_CLIENTS, f"{LEAST_CLIENTS} clients", clients)

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        verdicts = judge(list(map(Tracer(context.tensors, context.global_model), updates)), context.samples)
        context.decides_between(np.array([verdict.score for verdict in verdicts]), 1.0)
        accused = (client for client, verdict in zip(context.node_ids, verdicts, strict=True) if verdict.is_faulty)
        context.state.update(dict.fromkeys(accused, context.round_id + self.rounds))
        context.reject([context.state.get(client, 0) >= context.round_id for client in context.node_ids])
        return updates
