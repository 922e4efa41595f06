"""What an objective is. Built-in objectives and users' own are written against this alone."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Targets

from ..data.samples import DataSet, Samples
from ..data.targets import DESCRIPTIONS

Array = NDArray[Any]
Activation = Literal["softmax", "sigmoid", "log-sigmoid"]


@dataclass(frozen=True)
class OutputSpec:
    """What a model must give for one sample."""

    shape: tuple[int, ...]
    #: The activations that a model may end in. The engine undoes them, so an objective always gets logits.
    activations: tuple[Activation, ...] = ()
    #: Whether one score may stand for the second of two classes.
    allows_single: bool = False
    #: The activations whose range does not hold the targets. A model that ends in one is refused.
    refused: tuple[Activation, ...] = ()


@dataclass(frozen=True)
class Predictions:
    """A model's outputs on all the samples that are being scored."""

    #: Yields (decoded outputs, `y`), a few million values at a time. If there are many, each call runs the model again.
    blocks: Callable[[], Iterator[tuple[Array, Array]]]
    #: The mean of each of the objective's `sample_metrics`.
    means: Mapping[str, float]


class _MetricParameter:
    """Shows a class's `metric` as the default of that parameter, which is where a scenario reads defaults from."""

    def __get__(self, instance: object, owner: type["Objective"]) -> inspect.Signature | None:
        if owner.__init__ is not Objective.__init__:
            return None
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature([inspect.Parameter("metric", keyword, default=owner.metric, annotation=str)])


class Objective:
    """A loss to train with, and the metrics to score by.

    Most objectives subclass a built-in one, and define only `loss`, or `metrics`, or both.
    """

    #: What each sample's `y` must hold.
    targets: ClassVar[Targets] = "classes"
    #: The metric that stop rules, tables and the report go by.
    metric: str = "loss"
    #: The metrics that a scenario may choose from, and for each whether higher is better.
    directions: ClassVar[Mapping[str, bool]] = {"loss": False}
    #: The model to use if a scenario names none, where the data set's own would not fit.
    default_model: ClassVar[str | None] = None

    __signature__ = _MetricParameter()

    def __init__(self, metric: str | None = None) -> None:
        if metric is not None and metric != self.metric:
            if metric not in self.directions:
                names = ", ".join(dict.fromkeys([self.metric, *self.directions]))
                raise ValueError(f"metric must be one of {names}, not {metric!r:.80}")
            self.metric, self.higher_is_better = metric, self.directions[metric]

    @cached_property
    def higher_is_better(self) -> bool:
        """The direction of `metric`. Set it beside a `metric` that `directions` does not list."""
        if self.metric not in self.directions:
            raise ValueError(
                f"its metric {self.metric!r:.80} is none of {', '.join(self.directions)}."
                " If `metrics` gives it, set higher_is_better to True or False beside it"
            )
        return self.directions[self.metric]

    def loss(self, outputs: Any, targets: Any) -> Any:
        """Return a batch's mean loss as one number. Takes and gives PyTorch tensors."""
        raise NotImplementedError

    def keras_loss(self, outputs: Any, targets: Any) -> Any:
        """The same for a Keras model, written with `keras.ops`."""
        raise NotImplementedError

    def metrics(self, outputs: Array, targets: Array) -> Mapping[str, float | None]:
        """Return further metrics by name, from the arrays of all samples at once. None means undefined."""
        return {}

    # The rest is for a new kind of objective.

    def check(self, data: DataSet) -> None:
        """Before training: raise ValueError if it cannot work with this data."""
        if data.targets != self.targets:
            raise ValueError(f"it needs {DESCRIPTIONS[self.targets]}, and the data has {DESCRIPTIONS[data.targets]}")

    def check_model(self, predict: Callable[[Samples], Array], data: DataSet) -> None:
        """Before training: raise ValueError if this model's scores would be meaningless."""

    def output_spec(self, data: DataSet) -> OutputSpec:
        """Say what a model must give."""
        return OutputSpec((*(data.input_shape if self.targets == "tokens" else ()), data.classes))

    def encode(self, y: Array, data: DataSet) -> Array:
        """Convert the data's `y` to the targets that the losses and `sample_metrics` get."""
        return y.astype(np.float32 if y.dtype.kind == "f" else np.int64)

    def decode(self, outputs: Array, data: DataSet) -> Array:
        """Convert outputs to the units of `y`, for `summary_metrics` and `metrics`."""
        return outputs

    def count(self, targets: Array) -> int:
        """Count what a batch's loss is the mean over."""
        return len(targets)

    def sample_metrics(self, outputs: Array, targets: Array) -> Mapping[str, Array]:
        """Return `loss` and `accuracy` for each target, where it has them. Clients take their means in every round."""
        return {}

    def keras_accuracy(self, outputs: Any, targets: Any) -> Any:
        """Return a training batch's accuracy, for a Keras model."""
        raise NotImplementedError

    def summary_metrics(self, predictions: Predictions) -> Mapping[str, float | None]:
        """Return further metrics by name. Unlike `metrics`, it never needs all outputs in memory."""
        return {}


def defined_at(objective: Objective, method: str) -> int:
    """Return how far below `Objective` the class lies whose `method` is in use: 0 if no subclass defines it."""
    classes = [cls for cls in reversed(type(objective).__mro__) if cls not in Objective.__mro__]
    return max((depth for depth, cls in enumerate(classes, 1) if method in vars(cls)), default=0)
