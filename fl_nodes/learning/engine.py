"""What a node asks of a learning library."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..weights import Weights


class UnfitModel(Exception):
    """The model cannot be trained on this data."""


@dataclass(frozen=True)
class Hyperparameters:
    epochs: int
    batch_size: int
    learning_rate: float

    def __post_init__(self) -> None:
        for name, least in ("epochs", 0), ("batch_size", 1):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
        if not isinstance(self.learning_rate, Real):
            raise ValueError(f"learning_rate must be a number, not {self.learning_rate!r}")

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> "Hyperparameters":
        return cls(int(published["epochs"]), int(published["batch_size"]), float(published["learning_rate"]))


@dataclass(frozen=True)
class Score:
    """Both are None where there were no samples."""

    accuracy: float | None = None
    loss: float | None = None


class Engine(Protocol):
    def initialize(self, rng: np.random.Generator) -> list[Tensor]:
        """Build the model with fresh weights, and describe its tensors."""

    def get_parameters(self) -> Weights:
        """A copy of the weights and buffers."""

    def set_parameters(self, weights: Weights) -> None:
        """Start afresh from these weights: nothing else of the last use may remain."""

    def train(self, samples: Samples, settings: Hyperparameters, rng: np.random.Generator) -> Score:
        """The score is the running mean over the last epoch's batches."""

    def evaluate(self, samples: Samples) -> Score: ...
