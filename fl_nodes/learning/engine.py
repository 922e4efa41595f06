"""What a node asks of a learning library."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..weights import SAFETENSORS_DTYPES, Weights, values_digest

Optimizer = Literal["sgd", "adam"]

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

    def __post_init__(self) -> None:
        for name, least in ("epochs", 0), ("batch_size", 1):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
        if not isinstance(self.learning_rate, Real) or self.optimizer not in ("sgd", "adam"):
            raise ValueError("learning_rate must be a number, and optimizer sgd or adam")

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> "Hyperparameters":
        return cls(**{name: published[name] for name in cls.__dataclass_fields__ if name in published})


@dataclass(frozen=True)
class Score:
    """Both are None where there were no samples."""

    accuracy: float | None = None
    loss: float | None = None


class Engine(Protocol):
    def initialize(self) -> list[Tensor]:
        """Check the model against the data, and describe its tensors."""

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


def require_scores(shape: object, classes: int) -> None:
    if shape != (2, classes):
        given = list(shape) if isinstance(shape, tuple) else shape
        raise UnfitModel(f"for 2 inputs it must give scores of shape [2, {classes}], not {given}")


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
