"""Tells a forged model from one that another CPU rounded differently."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedwitness.chaincode.records import Task
from fedwitness.fl_nodes.algorithms.optimizers import ServerOptimizer
from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.weights import Weights, is_bfloat16, precision_of

# The allowed difference, in units of the dtype's precision times the size of the numbers that gave the value.
TOLERANCE = 4
_SINGLE_PRECISION = precision_of(np.float32)


def difference(signed: Weights, expected: Weights, sizes: Callable[[str], Vector], slack: Weights | None = None) -> str:
    """Describe the first tensor that differs by more than rounding and its `slack`. Returns "" if none does.

    `sizes` gives, for a tensor's name, the size of the numbers from which each of its values was computed.
    """
    for name, values in expected.items():
        right = as_doubles(values)
        gaps = np.abs(as_doubles(signed[name]) - right)
        allowed = TOLERANCE * precision_of(values.dtype) * sizes(name)
        if is_bfloat16(values.dtype):
            # Four of its coarse units would hide a whole step. It is computed in float32 and rounded once.
            allowed = TOLERANCE * _SINGLE_PRECISION * sizes(name) + precision_of(values.dtype) * np.abs(right)
        if (beyond := gaps > allowed + (np.ravel(slack[name]) if slack and name in slack else 0)).any():
            return f"{beyond.sum()} of the {beyond.size} values of {name!r} differ, by up to {gaps.max():.3g}"
    return ""


def has_many_coarse_differences(signed: Weights, expected: Weights) -> bool:
    """Whether more bfloat16 values differ than rounding would move. About one in 10,000 lies near enough to a tie."""
    coarse = [name for name, values in expected.items() if is_bfloat16(values.dtype)]
    differing = sum(np.count_nonzero(as_doubles(signed[name]) != as_doubles(expected[name])) for name in coarse)
    return bool(differing > 1 + sum(expected[name].size for name in coarse) / 1000)


def as_doubles(values: Vector) -> Vector:
    return np.ravel(values).astype(np.float64)


class SensitivityProbe(ServerOptimizer):
    """Runs a server optimiser, and measures how far the rounding of its inputs could move its step.

    An optimiser that divides by the size of past updates can turn a rounding error into a whole step, and one with
    momentum adds errors up. So two more copies follow the run, with each update pushed up and down by the tolerance.
    """

    def __init__(self, build: Callable[[], ServerOptimizer]) -> None:
        self._optimizer = build()
        self._copies: list[tuple[int, ServerOptimizer, dict[Any, Any]]] = [(sign, build(), {}) for sign in (1, -1)]
        self._spread: Vector = np.zeros(0)

    def __call__(self, update: Vector, state: dict[Any, Any]) -> Vector:
        error = TOLERANCE * _SINGLE_PRECISION * np.abs(update).max(initial=0)
        step = np.asarray(self._optimizer(update.copy(), state))
        up, down = (np.abs(copy(update + sign * error, own_state) - step) for sign, copy, own_state in self._copies)
        self._spread = up + down
        return step

    def slack(self, task: Task) -> Weights:
        """Return, for each trained value, how far the copies' last steps would have moved it from where it is."""
        trained = [tensor for tensor in task.model.tensors if not tensor.buffer]
        ends = np.cumsum([math.prod(tensor.shape) for tensor in trained])
        parts = np.split(task.server_learning_rate * self._spread, ends[:-1])
        return {tensor.name: part for tensor, part in zip(trained, parts, strict=True)}
