"""How a rule runs models on the server's own data, in a way that an audit can replay without that data.

The server stores each answer that a rule got, and signs the digests: `root_sha256` for the model that it trained, and
`scores_sha256` for the scores and the results of `run_models`. A replay reads the answers back in the same order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import GlobalModel, Tensor

from ..learning.engine import Score
from ..model_file import ModelFile
from ..weights import Weights

# (a digest; the node that made the file; its tensors, or None for any) -> its arrays
LoadFile = Callable[[str, str, Sequence[Tensor] | None], Weights]
# The same, but it returns the file with its values checked, and holds none of them in memory.
OpenFile = Callable[[str, str, Sequence[Tensor]], ModelFile]
# In the file of scores, this and a number name each result of `run_models`.
_MEASUREMENT = "run_models/"


class Runner(Protocol):
    """Runs whole models on inputs that are nobody's data."""

    def noise(self, count: int, rng: np.random.Generator) -> Iterator[NDArray[Any]]: ...

    def logits(self, weights: Weights, inputs: NDArray[Any]) -> NDArray[Any]: ...


class Evaluator(Protocol):
    """The source of the answers."""

    def evaluate(self, label: str, weights: Weights) -> Score:
        """Score a model on the samples of the rule `label`."""

    def train(self, base: Weights, global_record: GlobalModel) -> Weights:
        """Train from `base` on the server's root samples, as the round asks its clients to."""

    def run_models(self, measure: Callable[[Runner], NDArray[Any]]) -> NDArray[Any]:
        """Return what `measure` finds."""


class NotRecorded(Exception):
    """A replayed rule asked for an answer that the server's files do not hold."""


class RecordedEvaluator:
    """Answers from the files that a round's closing record names."""

    def __init__(self, closing_record: GlobalModel, tensors: Sequence[Tensor], load: LoadFile) -> None:
        self._record = closing_record
        self._tensors = tensors
        self._load = load
        self._scores: list[Score] | None = None
        self._measured = 0

    @cached_property
    def _file(self) -> Weights:
        digest = self._record.scores_sha256
        return self._load(digest, self._record.node_id, None) if digest else {}

    def run_models(self, measure: Callable[[Runner], NDArray[Any]]) -> NDArray[Any]:
        if (found := self._file.get(f"{_MEASUREMENT}{self._measured}")) is None:
            raise NotRecorded("the server recorded fewer results of run_models than it asks for")
        self._measured += 1
        return found

    def evaluate(self, label: str, weights: Weights) -> Score:
        if self._scores is None:
            scores = {name: values for name, values in self._file.items() if not name.startswith(_MEASUREMENT)}
            self._scores = _scores_in(scores)[::-1] if self._record.scores_sha256 else []
        if not self._scores:
            raise NotRecorded("the server recorded fewer scores than it asks for")
        return self._scores.pop()

    def train(self, base: Weights, global_record: GlobalModel) -> Weights:
        if not self._record.root_sha256:
            raise NotRecorded("the server recorded no model of its own")
        return self._load(self._record.root_sha256, self._record.node_id, self._tensors)


def as_recorded(score: Score) -> Score:
    """Return the score as a replay will read it back: a loss of NaN is infinite, and any other NaN is None."""
    if score.loss is not None and math.isnan(score.loss):
        score = replace(score, loss=math.inf)
    return _scores_in(scores_file([score]))[0]


def scores_file(scores: Sequence[Score], measurements: Sequence[NDArray[Any]] = ()) -> Weights:
    """Return the answers as arrays: one for each metric, with a value for each call, and each measurement."""
    names = {"accuracy", "loss"}.union(*(score.metrics for score in scores))
    columns = {name: np.array([score.of(name) for score in scores], np.float64) for name in sorted(names)}
    return columns | {f"{_MEASUREMENT}{n}": values for n, values in enumerate(measurements)}


def _scores_in(file: Weights) -> list[Score]:
    if not {"accuracy", "loss"} <= file.keys() or {values.shape for values in file.values()} != {(file["loss"].size,)}:
        raise NotRecorded("the server's file of scores is malformed")
    columns = {name: [None if math.isnan(v) else float(v) for v in values.tolist()] for name, values in file.items()}
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [Score(row.pop("accuracy"), row.pop("loss"), row) for row in rows]
