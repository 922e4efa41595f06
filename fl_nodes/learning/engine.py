"""What a node asks of a learning library."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..weights import SAFETENSORS_DTYPES, Weights, values_digest

Optimizer = Literal["sgd", "adam"]

LARGEST_TRIAL_BATCH = 32

# The names that PyTorch and Keras give to the statistics of their normalisation layers.
_NEVER_NEGATIVE = ("running_var", "num_batches_tracked", "moving_variance")


class UnfitModel(Exception):
    """The model cannot be trained on this data."""


@dataclass(frozen=True)
class Hyperparameters:
    """The optimizer starts afresh in every round. `momentum` is that of SGD."""

    epochs: int
    batch_size: int
    learning_rate: float
    optimizer: Optimizer = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    #: If set, a client takes exactly this many steps, whatever `epochs` is.
    steps: int | None = None

    def __post_init__(self) -> None:
        for name, least in ("epochs", 0), ("batch_size", 1):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
        if not isinstance(self.learning_rate, Real) or self.optimizer not in ("sgd", "adam"):
            raise ValueError("learning_rate must be a number, and optimizer sgd or adam")

    def step_count(self, num_samples: int) -> int:
        """How many steps a client with this many samples takes."""
        if not (num_samples and self.epochs):
            return 0
        return self.steps or self.epochs * -(-num_samples // self.batch_size)

    def published(self) -> dict[str, Any]:
        """The settings as a record holds them."""
        return {
            name: getattr(self, name) for name in ("epochs", "batch_size", "learning_rate", "optimizer", "momentum")
        }

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> "Hyperparameters":
        return cls(**{name: published[name] for name in cls.__dataclass_fields__ if name in published})


@dataclass(frozen=True)
class Correction:
    """Added to each step's gradient: `proximal` * (weights - `centre`) + `shift`, for each trained tensor by name."""

    proximal: float = 0.0
    centre: Weights = field(default_factory=dict)
    shift: Weights = field(default_factory=dict)


# (the model, a batch of inputs, its targets) -> the loss to descend, in the model's own library
Loss = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class Score:
    """Both are None where there were no samples."""

    accuracy: float | None = None
    loss: float | None = None
    #: The objective's further metrics, by name.
    metrics: Mapping[str, float | None] = field(default_factory=dict)

    def of(self, metric: str) -> float | None:
        return {"accuracy": self.accuracy, "loss": self.loss, **self.metrics}.get(metric)


class Engine(Protocol):
    def initialize(self) -> list[Tensor]:
        """Check the model against the data, and describe its tensors. `run_trial` confirms which are frozen."""

    def get_parameters(self) -> Weights:
        """A copy of the weights and buffers."""

    def set_parameters(self, weights: Weights) -> None:
        """Start afresh from these weights: nothing else of the last use may remain."""

    def train(self, samples: Samples, settings: Hyperparameters, rng: np.random.Generator) -> Score:
        """The score is the running mean over the last epoch's batches."""

    def evaluate(self, samples: Samples, threads: int = 1) -> Score:
        """It may use more `threads`, so offer them only for a model that draws and changes nothing as it scores."""


def describe_tensor(
    name: str, shape: tuple[int, ...], dtype: str, is_trained: bool, frozen: NDArray[Any] | None = None
) -> Tensor:
    """What training does not change by gradients is a buffer. `frozen` are its values, if nothing changes them."""
    if dtype not in SAFETENSORS_DTYPES:
        raise UnfitModel(f"its state {name!r} is {dtype}, which a model file cannot hold")
    is_buffer = not (is_trained and dtype.startswith("float"))
    return Tensor.model_validate(
        {"name": name, "shape": list(shape), "dtype": dtype, "buffer": is_buffer}
        | {"frozen_sha256": None if frozen is None else values_digest(frozen)}
        | {"nonnegative": is_buffer and name.rpartition(".")[2] in _NEVER_NEGATIVE}
    )


@contextmanager
def blaming_the_model(when: str) -> Iterator[None]:
    """Turns any failure into an `UnfitModel` that says "it fails `when`" and why."""
    try:
        yield
    except Exception as error:
        raise failure(when, error) from error


def failure(when: str, error: Exception) -> UnfitModel:
    cause = str(error) if isinstance(error, UnfitModel) else f"{type(error).__name__}: {error}"
    cause = cause.strip().removesuffix(".")
    # TensorFlow puts a stack trace in the middle of its messages.
    return UnfitModel(f"it fails {when}: {cause if len(cause) <= 700 else f'{cause[:300]} ... {cause[-400:]}'}")


def in_training(batch_size: int) -> str:
    return f"in training on a batch of {'one sample' if batch_size == 1 else f'{batch_size} samples'}"


def spread(samples: Samples, count: int) -> Samples:
    """Evenly spaced ones, repeated if there are too few."""
    return samples[np.linspace(0, len(samples) - 1, count).astype(np.int64)]


def perturbed(weights: Weights, tensors: Sequence[Tensor], scale: float, rng: np.random.Generator) -> Weights:
    """With uniform noise of up to `scale` on the trained tensors."""
    noise = ((t, scale * (2 * rng.random(t.shape, np.float32) - 1)) for t in tensors if not t.buffer)
    return weights | {t.name: np.asarray(weights[t.name] + values, t.dtype) for t, values in noise}


def never_alone(inputs: NDArray[Any]) -> NDArray[Any]:
    """Doubles a batch of one for scoring, since a model that calls `squeeze()` would lose its batch axis."""
    return np.concatenate([inputs, inputs]) if len(inputs) == 1 else inputs


def judge(logits: NDArray[Any], labels: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each sample, whether it was right and its cross-entropy."""
    logits = logits.astype(np.float64)
    with np.errstate(all="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]
    # argmax takes a NaN for the highest score, which would be right now and then.
    return np.column_stack([(logits.argmax(axis=1) == labels) & ~np.isnan(logits).any(axis=1), losses])


def score_of(judged: list[NDArray[np.float64]]) -> Score:
    return Score(*np.concatenate(judged).mean(axis=0).tolist()) if judged else Score()
