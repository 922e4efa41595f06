"""Turns a model's outputs into a `Score` by asking the objective, for any library and in bounded memory."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Literal

import numpy as np

from ..data.samples import DataSet, Samples
from ..objectives.base import Array, Objective, Predictions, defined_at
from .engine import Score, UnfitModel, spread

# In output values: those judged at once, those kept between two passes, and those that `Objective.metrics` may get.
_BLOCK, _KEPT, _WHOLE = 2**22, 2**24, 2**27
_TRIAL_SAMPLES, _PAIRED_SAMPLES = 256, 32
# A user's loss may compare every pair of samples in a batch.
_LOSS_BATCH = 1024
_KEY = "objective"
_METRIC_NAME = re.compile(r"[A-Za-z][\w.@-]{0,62}")

LossMethod = Literal["loss", "keras_loss"]
# Runs the model on these samples, and yields its outputs batch by batch, in order.
Predict = Callable[[Samples], Iterable[Array]]


class Scorer:
    """Scores one model. `method` names the objective's loss in its library, and `loss_of` applies that to arrays."""

    def __init__(
        self, objective: Objective, data: DataSet, method: LossMethod, loss_of: Callable[[Array, Array], float]
    ) -> None:
        self._objective = objective
        self._data = data
        self._loss_of = loss_of
        self._name = type(objective).__name__
        with self._blaming("cannot be used"):
            objective.check(data)
        self.spec = objective.output_spec(data)
        self._width = math.prod(self.spec.shape)
        depth = defined_at(objective, method)
        # An inherited loss for this library would silently stand in for the one that a subclass wrote for the other.
        if depth < max(1, defined_at(objective, "loss"), defined_at(objective, "keras_loss")):
            library = "PyTorch" if method == "loss" else "Keras"
            raise UnfitModel(f"it is a {library} model, and the objective {self._name} has no `{method}` of its own")
        #: Whether the loss to report is the library's, because `sample_metrics` knows another one or none.
        self.has_own_loss = depth > defined_at(objective, "sample_metrics")
        self._has_own_metrics = defined_at(objective, "metrics") > 0

    def batch_size(self, usual: int) -> int:
        """Reduce a number of samples so that their outputs fit in memory."""
        return max(2, min(usual, _KEPT // self._width))

    def check_before_training(self, predict: Predict) -> None:
        """Raise `UnfitModel` now for what would go wrong in a round."""
        with self._blaming("refuses it", "model"):
            self._objective.check_model(lambda samples: np.concatenate(list(predict(samples))), self._data)
        if self._has_own_metrics:
            self._require_room(len(self._data.test))
        test = self._data.test or self._data.train  # A silo may hold out nothing.
        if not type(self._objective).__module__.startswith(Objective.__module__.rpartition(".")[0]):  # A user's own.
            self.score(spread(test, self.batch_size(min(len(test), _TRIAL_SAMPLES))), predict, all_metrics=True)
            if self.spec.shape == (1,) and test.y.shape[1:] == (1,):
                self._refuse_broadcasting(spread(self._data.train, _PAIRED_SAMPLES).y)

    def _refuse_broadcasting(self, y: Array) -> None:
        """Refuse a loss or metric that is written for targets of (samples,), and so pairs every output with each."""
        objective, targets = self._objective, self._objective.encode(y, self._data)
        outputs = np.random.default_rng(0).normal(size=y.shape).astype(np.float32)
        decoded = objective.decode(outputs, self._data)
        loss = _broadcasting(lambda some: {"loss": self._loss_of(outputs, some)}, targets)
        if name := loss or _broadcasting(lambda some: objective.metrics(decoded.copy(), some), y):
            raise UnfitModel(
                f"the {name} of the objective {self._name} compares each output with every sample's target. Outputs"
                " and targets both have the shape (samples, 1), so squeeze both or neither",
                _KEY,
            )

    def score(self, samples: Samples, predict: Predict, all_metrics: bool) -> Score:
        """Score the model. Without `all_metrics`, stop at the loss and accuracy if the objective goes by one."""
        if not len(samples):
            return Score()
        objective, tally, kept = self._objective, Tally(self._objective), []
        is_kept = len(samples) * self._width <= _KEPT
        for outputs, y in _blocks(samples, predict):
            targets = objective.encode(y, self._data)
            with self._blaming("fails"):
                tally.add(outputs, targets)
                if self.has_own_loss:
                    parts = math.ceil(len(y) / _LOSS_BATCH)
                    for some, theirs in zip(
                        np.array_split(outputs, parts), np.array_split(targets, parts), strict=True
                    ):
                        tally.add_loss(self._loss_of(some, theirs), theirs)
            if is_kept:
                kept.append((outputs, y))
        if (score := tally.score()).loss is None:
            raise UnfitModel(f"the objective {self._name} defines `sample_metrics`, which must give 'loss'", _KEY)
        if not all_metrics and score.of(objective.metric) is not None:
            return score

        def blocks() -> Iterator[tuple[Array, Array]]:
            return ((objective.decode(outputs, self._data), y) for outputs, y in kept or _blocks(samples, predict))

        with self._blaming("fails"):
            found: dict[str, float | None] = {"loss": score.loss}
            found |= {} if score.accuracy is None else {"accuracy": score.accuracy}
            found |= objective.summary_metrics(Predictions(blocks, tally.means))
            if self._has_own_metrics:
                self._require_room(len(samples))
                whole = np.concatenate([outputs for outputs, _ in blocks()])
                found |= _checked(objective.metrics(whole, samples.y.copy()), found)
            if objective.metric not in found:
                raise ValueError(f"its metric is {objective.metric!r}, and it gives only {', '.join(found)}")
        return Score(found.pop("accuracy", None), found.pop("loss"), found)

    def _require_room(self, samples: int) -> None:
        if samples * self._width > _WHOLE:
            raise UnfitModel(
                f"the objective {self._name} would get {samples * self._width:,} outputs at once in `metrics`, and the"
                f" limit is {_WHOLE:,}. Define `summary_metrics` instead, which gets them in blocks",
                _KEY,
            )

    @contextmanager
    def _blaming(self, what: str, key: str = _KEY) -> Iterator[None]:
        try:
            yield
        except UnfitModel:
            raise
        except Exception as error:
            cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise UnfitModel(f"the objective {self._name} {what}: {cause}", key) from error


class Tally:
    """The running means of an objective's `sample_metrics`, and of a loss that the library has worked out."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._names: list[str] = []
        self._rows: list[Array] = []
        self._loss_sum, self._loss_count = 0.0, 0
        self.means: dict[str, float] = {}

    def add(self, outputs: Array, targets: Array) -> None:
        """Take in the `sample_metrics` of these outputs."""
        if found := self._objective.sample_metrics(outputs, targets):
            self._names = list(found)
            self._rows.append(np.column_stack(list(found.values())))

    def add_loss(self, mean: float, targets: Array) -> None:
        """Take in a batch's mean loss, which then stands in for that of `sample_metrics`."""
        count = self._objective.count(targets)
        self._loss_sum += count * mean
        self._loss_count += count

    def score(self) -> Score:
        """Fill in `means`, and return the accuracy and the loss."""
        if self._rows:
            means = np.concatenate(self._rows).mean(axis=0, dtype=np.float64)
            self.means = dict(zip(self._names, means.tolist(), strict=True))
        loss = self._loss_sum / self._loss_count if self._loss_count else self.means.get("loss")
        return Score(self.means.get("accuracy"), loss)


def _blocks(samples: Samples, predict: Predict) -> Iterator[tuple[Array, Array]]:
    """Join the model's batches into blocks, each with its `y`."""
    start, rows, batches = 0, 0, []
    for outputs in predict(samples):
        batches.append(outputs)
        rows += len(outputs)
        if len(batches) * outputs.size >= _BLOCK or start + rows == len(samples):
            yield np.concatenate(batches) if len(batches) > 1 else outputs, samples.y[start : start + rows]
            start, rows, batches = start + rows, 0, []


def _checked(given: object, known: Mapping[str, object]) -> dict[str, float | None]:
    """Check what a user's `metrics` returned. NaN counts as undefined."""
    if not isinstance(given, Mapping):
        raise ValueError(f"`metrics` must return a dict from names to numbers, not {type(given).__name__}")
    for name, value in given.items():
        if not (isinstance(name, str) and _METRIC_NAME.fullmatch(name)):
            raise ValueError(f"a metric needs a short name of letters, digits and _, such as top_2; not {name!r:.80}")
        if name in known:
            raise ValueError(f"there is a metric {name!r} already. Give yours another name")
        if not (value is None or isinstance(value, Real)):
            raise ValueError(f"the metric {name!r} must be a number or None, not {type(value).__name__}")
    values = {name: None if value is None or math.isnan(value) else float(value) for name, value in given.items()}
    if not 0 <= (values.get("accuracy") or 0) <= 1:
        raise ValueError(f"the metric 'accuracy' must lie from 0 to 1, not {values['accuracy']}")
    return values


def _broadcasting(measure: Callable[[Array], Mapping[str, float | None]], targets: Array) -> str | None:
    """Name a figure that ignores the order of a column of targets, but not that of the same targets as a vector."""

    def is_unchanged(given: Array) -> dict[str, bool]:
        first, *others = (measure(np.roll(given, shift, axis=0)) for shift in range(3))
        return {
            name: all(math.isclose(value or 0, other[name] or 0, rel_tol=1e-5) for other in others)
            for name, value in first.items()
        }

    try:
        as_vector, as_column = is_unchanged(targets[:, 0]), is_unchanged(targets)
    except Exception:
        return None  # It takes no vector, or not these made-up outputs.
    return next((name for name in as_column if as_column[name] and not as_vector.get(name, True)), None)
