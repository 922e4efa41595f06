"""Turns a client's update into integers that can be masked and summed, and a sum back into a mean.

A vector starts with 64-bit numbers, each in two words: the three figures, then the changes of the buffers. One 32-bit
word follows for each trained value.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Dtype, Figure, MaskKey, SecureAggregation, Task, Tensor

from ...weights import UnusableModel, Weights, blocks, first_non_finite, flatten, size_limit
from .primitives import Words

FIGURES: tuple[Figure, ...] = get_args(Figure)
SCALE = 2.0**30
#: The largest loss, and the largest change of a buffer, that a sum can hold.
WIDE_LIMIT = 2.0**32
# A server could make every value saturate, and then read each client's signs from the sum.
_MOST_CLIPPED = 0.1
# Or it could round all clients but one to zero. Steps as fine as float32's own are no such trick.
_MOST_ROUNDED, _HARMLESS_STEP = 0.5, 2.0**-20


class TooCoarse(Exception):
    """Rounding would leave little of the update, so it would hide no other client's."""


@dataclass(frozen=True)
class Contribution:
    """What one client adds to a sum, before it is weighted. `clipped` counts the values that `clip` has cut."""

    update: NDArray[Any]
    buffers: NDArray[np.float64]
    figures: Mapping[Figure, float]
    clipped: int = 0


class Layout:
    """Where each number of a task's model is in its vectors."""

    def __init__(self, task: Task) -> None:
        assert task.secure
        self.task = task
        self.terms: SecureAggregation = task.secure
        self.buffers = [tensor for tensor in task.model.tensors if tensor.buffer and not tensor.frozen_sha256]
        self.wide = len(FIGURES) + _count(self.buffers)
        self.words = 2 * self.wide + _count([tensor for tensor in task.model.tensors if not tensor.buffer])

    @cached_property
    def masked_tensors(self) -> list[Tensor]:
        """What the file of a masked vector holds. Its integers are to be read as unsigned."""
        return self._vector("masked", "int32")

    @cached_property
    def sum_tensors(self) -> list[Tensor]:
        """What the file of a sum holds. Its integers are to be read as unsigned."""
        return self._vector("sum", "int64")

    def _vector(self, name: str, dtype: Dtype) -> list[Tensor]:
        # Not validated: a hostile task may declare more values than any file can hold, and an audit must go on.
        return [Tensor.model_construct(name=name, shape=[self.words], dtype=dtype, buffer=False)]

    @cached_property
    def largest_vector(self) -> int:
        return size_limit(self.masked_tensors)

    def weight(self, keys: Collection[MaskKey]) -> int:
        return sum(key.num_samples for key in keys) if self.task.weighting == "samples" else len(keys)

    def buffer_values(self, model: Weights) -> NDArray[np.float64]:
        return np.concatenate([np.empty(0), *(np.ravel(model[t.name]) for t in self.buffers)], dtype=np.float64)

    def contribution(self, model: Weights, base: Weights, figures: Mapping[str, Any]) -> Contribution:
        """Return what a client with this trained model adds. Raises `UnusableModel` if a sum cannot hold it."""
        tensors, clip = self.task.model.tensors, self.terms.clip
        if {name: list(values.shape) for name, values in model.items()} != {t.name: t.shape for t in tensors}:
            raise UnusableModel("wrong-shape", "its model does not have the task's tensors")
        with np.errstate(over="ignore", invalid="ignore"):
            update = flatten(model, tensors)
            update -= flatten(base, tensors)
            buffers = self.buffer_values(model) - self.buffer_values(base)
        if first_non_finite({"update": update, "buffers": buffers}):
            raise UnusableModel("non-finite", "its model holds NaN or infinity")
        if np.abs(buffers).max(initial=0) > WIDE_LIMIT:
            raise UnusableModel("out-of-range", "a buffer changed by more than 2³². Standardise the data")
        clipped = 0
        if (largest := float(max(update.max(initial=0), -update.min(initial=0)))) > clip:
            whole, update = update, np.clip(update, -clip, clip)
            if _length((whole - update) / largest) > _MOST_CLIPPED * _length(whole / largest):
                problem = f"a value changed by {largest:.3g}, and secure_aggregation.clip is {clip:g}"
                raise UnusableModel("out-of-range", f"{problem}. Raise that, or lower the learning rate")
            clipped = int(np.count_nonzero(whole != update))
        # Capped and never left out, since which figures a client has is public, and must not depend on their values.
        given = {name: figures[name] for name in FIGURES if figures.get(name) is not None}
        capped = np.clip(np.nan_to_num(list(given.values()), nan=WIDE_LIMIT), -WIDE_LIMIT, WIDE_LIMIT)
        return Contribution(update, buffers, dict(zip(given, capped.tolist(), strict=True)), clipped)

    def has_coarse_steps(self, own: MaskKey, roster: Sequence[MaskKey]) -> bool:
        """Whether this client's update is rounded so coarsely that it may refuse to send it."""
        return self.terms.clip * self.weight(roster) / self.weight([own]) > _HARMLESS_STEP * SCALE

    def quantise(self, mine: Contribution, own: MaskKey, roster: Sequence[MaskKey]) -> Words:
        """Weight a contribution by its client's share of the roster, and round it. Raises `TooCoarse`."""
        share, words = self.weight([own]) / self.weight(roster), np.zeros(self.words, "<u4")
        factor, trained = share * SCALE / self.terms.clip, words[2 * self.wide :].view("<i4")
        for block in blocks(len(trained)):
            trained[block] = np.rint(np.multiply(mine.update[block], factor, dtype=np.float64))
        if self.has_coarse_steps(own, roster):
            exact = np.multiply(mine.update, factor, dtype=np.float64)
            if _length(np.rint(exact) - exact) > _MOST_ROUNDED * _length(exact):
                raise TooCoarse
        wide = words[: 2 * self.wide].view("<i8")
        wide[len(FIGURES) :] = np.rint(mine.buffers * (share * SCALE))
        for name in shared_figures(roster):
            wide[FIGURES.index(name)] = round(mine.figures.get(name, 0) * own.num_samples * figure_unit(name, roster))
        return words


def shared_figures(roster: Sequence[MaskKey]) -> list[Figure]:
    """Return the figures that all have. Any other could end up in a sum of one."""
    return [name for name in FIGURES if all(name in key.figures for key in roster)]


def figure_unit(name: Figure, roster: Sequence[MaskKey]) -> float:
    """Return what a figure, times its client's samples, is multiplied by before it is rounded.

    An accuracy is rounded to whole samples. It is a fraction with few possible values, so a finer sum of a few could be
    solved for its terms.
    """
    return SCALE / sum(key.num_samples for key in roster) if name == "training_loss" else 1.0


def _count(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _length(vector: NDArray[Any]) -> float:
    return math.sqrt(np.square(vector, dtype=np.float64).sum())
