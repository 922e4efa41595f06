"""The interface through which a node trains and scores a model, whatever its library."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..data.samples import DataSet, Samples
from ..objectives.base import Objective
from ..weights import SAFETENSORS_DTYPES, Weights, is_float, values_digest
from .augmentations import Augmentation, Augmenter
from .secret_random import SecretRandom

Optimizer = Literal["sgd", "adam"]

LARGEST_TRIAL_BATCH = 32

# The names that PyTorch and Keras give to the statistics of their normalisation layers.
_NEVER_NEGATIVE = ("running_var", "num_batches_tracked", "moving_variance")


class UnfitModel(Exception):
    """The model cannot be trained on this data. `key` is the setting to change."""

    def __init__(self, message: str, key: str = "model") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Hyperparameters:
    """How a client trains in one round. The optimizer starts afresh in every round. `momentum` is that of SGD."""

    #: With 0, a client does not train at all, whatever `steps` is.
    epochs: int
    batch_size: int
    learning_rate: float
    optimizer: Optimizer = "sgd"
    momentum: float = 0.0
    #: This multiple of the weights is added to each gradient, as torch.optim does.
    weight_decay: float = 0.0
    #: If set, a client trains on exactly this many batches, through as many epochs as that takes.
    steps: int | None = None
    #: The augmentations, in order, as a record holds them: ("flip", "crop(padding=4)").
    augment: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, least in ("epochs", 0), ("batch_size", 1), *([] if self.steps is None else [("steps", 1)]):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
        for name in "learning_rate", "momentum", "weight_decay":
            if not isinstance(value := getattr(self, name), Real):
                raise ValueError(f"{name} must be a number, not {value!r}")
        if self.optimizer not in ("sgd", "adam"):
            raise ValueError(f"optimizer must be sgd or adam, not {self.optimizer!r}")
        if self.steps and self.epochs > 1:
            raise ValueError(f"steps is {self.steps}, so epochs cannot be {self.epochs}. Set steps to None as well")
        if not isinstance(self.augment, list | tuple) or not all(isinstance(text, str) for text in self.augment):
            raise ValueError(f"augment must be a list of texts such as 'crop(padding=4)', not {self.augment!r}")
        object.__setattr__(self, "augment", tuple(self.augment))

    def step_count(self, num_samples: int) -> int:
        """Count the steps that a client with this many samples takes."""
        if not (num_samples and self.epochs):
            return 0
        return self.steps or self.epochs * self._epoch_length(num_samples)

    def batches(self, num_samples: int, rng: np.random.Generator) -> Iterator[NDArray[np.int64]]:
        """Yield the samples' places for each step. Each epoch is shuffled anew, and its last batch may be short."""
        length, size = self._epoch_length(num_samples), int(self.batch_size)
        for step in range(self.step_count(num_samples)):
            if not (start := step % length * size):
                order = rng.permutation(num_samples)
            yield order[start : start + size]

    def sample_rate(self, num_samples: int) -> float:
        """Return a sample's chance of being in a batch under Poisson sampling: once an epoch, as in Opacus."""
        return 1 / max(1, self._epoch_length(num_samples))

    def first_scored_step(self, num_samples: int) -> int:
        """The step, from 0, at which the last epoch's worth of batches begins. The training score covers those."""
        return max(0, self.step_count(num_samples) - self._epoch_length(num_samples))

    def published(self) -> dict[str, Any]:
        """The settings as a record holds them: `epochs` or `steps`, and the optional ones only if they are in use."""
        values = vars(self) | {"augment": list(self.augment)}
        del values["epochs" if self.steps and self.epochs else "steps"]
        return {name: value for name, value in values.items() if value or name not in ("weight_decay", "augment")}

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> "Hyperparameters":
        """The inverse of `published`. Raises ValueError for anything that a client could not follow in full."""
        if unknown := published.keys() - cls.__dataclass_fields__.keys():
            raise ValueError(f"the hyperparameter {min(unknown)!r} is unknown to this version of fedwitness")
        if missing := {"batch_size", "learning_rate"} - published.keys():
            raise ValueError(f"the hyperparameters lack {min(missing)}")
        if ("epochs" in published) == (published.get("steps") is not None):
            raise ValueError("the hyperparameters must hold either epochs or steps")
        return cls(**{"epochs": 1, **published})

    def _epoch_length(self, num_samples: int) -> int:
        return -(-num_samples // int(self.batch_size))


@dataclass(frozen=True)
class Correction:
    """Added to each step's gradient: `proximal` * (weights - `centre`) + `shift`, for each trained tensor by name."""

    proximal: float = 0.0
    centre: Weights = field(default_factory=dict)
    shift: Weights = field(default_factory=dict)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ValueError unless it fits trained tensors of these shapes. `shift` may leave some out."""
        if self.proximal and (missing := shapes.keys() - self.centre.keys()):
            raise ValueError(f"the correction has no centre for {min(missing)!r}")
        for name, values in *self.centre.items(), *self.shift.items():
            if np.shape(values) != shapes.get(name):
                raise ValueError(f"the correction's {name!r} of shape {np.shape(values)} fits no trained tensor")


# (the model, a batch of inputs, its targets) -> the loss to descend, in the model's own library
Loss = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class Score:
    """How well a model did. A figure is None if there were no samples, or if the objective has no such figure."""

    accuracy: float | None = None
    loss: float | None = None
    #: The objective's further metrics, by name.
    metrics: Mapping[str, float | None] = field(default_factory=dict)

    def of(self, metric: str) -> float | None:
        """Look up any figure by name."""
        return {"accuracy": self.accuracy, "loss": self.loss, **self.metrics}.get(metric)


@dataclass(frozen=True)
class Trace:
    """What an engine can see of its model's structure, whatever the weights, the data and the machine are."""

    #: The versions of the libraries whose layers it uses, which may each give another digest.
    libraries: Mapping[str, str] = field(default_factory=dict)
    #: The digest of its operations, unless they cannot be seen.
    sha256: str | None = None
    #: Whether other values or random numbers may give other operations.
    varies: bool = False


@dataclass(frozen=True)
class EngineSetup:
    """What an engine is started with, beside its model."""

    #: Builds another such model.
    build: Callable[[], Any]
    data: DataSet
    objective: Objective
    device: str
    #: The size of the batch on which the model's outputs are examined in training mode.
    probe_size: int
    #: Users' own augmentations, by the texts that name them in `Hyperparameters.augment`.
    own_augmentations: Mapping[str, Augmentation]
    #: Whether DP-SGD may be asked for. Its trial needs a further copy of the first weights.
    may_train_privately: bool

    def augmenter(self, settings: Hyperparameters) -> Augmenter:
        """Build the augmentations that `settings` name, and try them on two samples. Raises `UnfitModel`."""
        try:
            augmenter = Augmenter(settings.augment, self.data, self.own_augmentations)
            if settings.augment:
                augmenter(self.data.inputs(self.data.train[:2]), np.random.default_rng(0))
        except ValueError as error:
            raise UnfitModel(str(error), "clients.augment") from error
        return augmenter


class Engine(Protocol):
    """Holds one model. Not thread-safe: the nodes of a process take turns with it."""

    def initialize(self) -> list[Tensor]:
        """Check the model against the data, and describe its tensors. `run_trial` confirms which are frozen."""

    def trace(self) -> Trace:
        """Describe the model's structure. It changes no weight and no generator."""

    def get_parameters(self) -> Weights:
        """A copy of the weights and buffers."""

    def view_parameters(self) -> Weights:
        """The same, only to be read. They may be the model's own memory, which the engine's next use overwrites."""

    def set_parameters(self, weights: Weights) -> None:
        """Start afresh from these weights: nothing else of the last use may remain."""

    def require(self, settings: Hyperparameters, *, corrects_gradients: bool, needs_settings: bool = False) -> None:
        """Raise `UnfitModel` if training could not follow these settings, or could not apply a `Correction`.

        `needs_settings` says that a result is wrong unless training goes by `settings`, as under a schedule.
        """

    def train(
        self,
        samples: Samples,
        settings: Hyperparameters,
        rng: np.random.Generator,
        *,
        correction: Correction | None = None,
        loss: Loss | None = None,
    ) -> Score:
        """Train from the current weights, and return the running mean score of the last epoch's batches.

        `loss` replaces the objective's. The score then holds that loss, and no accuracy.
        """

    def evaluate(self, samples: Samples, threads: int = 1, *, all_metrics: bool = False) -> Score:
        """Score the current weights: the loss, the accuracy and the objective's own metric, or else all its metrics.

        It uses up to `threads` threads, and only where the score cannot depend on their number.
        """

    def arithmetic(self) -> dict[str, str]:
        """Name what the last bits of its results depend on, beside the CPU: its library, and its own choices."""

    def module(self) -> Any:
        """Return a private copy of the library's model, with the current weights."""

    def gradients(self, samples: Samples, loss: Loss | None = None) -> Weights:
        """Return the gradient of the mean loss for each trained tensor, in evaluation mode. It changes nothing."""


@dataclass(frozen=True)
class GradientNoise:
    """How DP-SGD hides each record. Its batches and its noise are drawn from `random`."""

    max_norm: float
    noise_multiplier: float
    random: SecretRandom


@runtime_checkable
class PrivateEngine(Protocol):
    """An engine that can also train by DP-SGD."""

    def require_private(self) -> None:
        """Raise `UnfitModel` if a record could affect training in any other way than through its own gradient."""

    def train_privately(
        self,
        samples: Samples,
        settings: Hyperparameters,
        noise: GradientNoise,
        *,
        correction: Correction | None = None,
        loss: Loss | None = None,
    ) -> None:
        """Train from the current weights by DP-SGD. It gives no score, since the noise would not cover one."""


def describe_tensor(
    name: str, shape: tuple[int, ...], dtype: str, is_trained: bool, frozen: NDArray[Any] | None = None
) -> Tensor:
    """Describe a tensor for the task. One that takes no gradient is a buffer. `frozen` are values that never change."""
    if dtype not in SAFETENSORS_DTYPES:
        raise UnfitModel(f"its state {name!r} is {dtype}, which a model file cannot hold")
    is_buffer = not (is_trained and is_float(dtype))
    return Tensor.model_validate(
        {"name": name, "shape": list(shape), "dtype": dtype, "buffer": is_buffer}
        | {"frozen_sha256": None if frozen is None else values_digest(frozen)}
        | {"nonnegative": is_buffer and name.rpartition(".")[2] in _NEVER_NEGATIVE}
    )


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Return the versions of these modules' packages, where they state one, without a build's suffix such as +cpu."""
    packages = sorted({module.partition(".")[0] for module in modules} - {"fedwitness"})
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    return {name: str(version).partition("+")[0] for name, version in versions.items() if version}


@contextmanager
def blaming_the_model(when: str) -> Iterator[None]:
    """Turn any failure into an `UnfitModel` that says "it fails `when`" and why."""
    try:
        yield
    except Exception as error:
        raise failure(when, error) from error


def failure(when: str, error: Exception) -> UnfitModel:
    """Word an error of the model's code for the user."""
    cause = str(error) if isinstance(error, UnfitModel) else f"{type(error).__name__}: {error}"
    cause = cause.strip().removesuffix(".")
    # TensorFlow puts a stack trace in the middle of its messages.
    return UnfitModel(f"it fails {when}: {cause if len(cause) <= 700 else f'{cause[:300]} ... {cause[-400:]}'}")


def in_training(batch_size: int) -> str:
    return f"in training on a batch of {'one sample' if batch_size == 1 else f'{batch_size} samples'}"


def spread(samples: Samples, count: int) -> Samples:
    """Pick `count` evenly spaced samples, with repeats if there are too few."""
    return samples[np.linspace(0, len(samples) - 1, count).astype(np.int64)]


def perturbed(weights: Weights, tensors: Sequence[Tensor], scale: float, rng: np.random.Generator) -> Weights:
    """Add uniform noise of up to `scale` to the trained tensors."""
    noise = ((t, scale * (2 * rng.random(t.shape, np.float32) - 1)) for t in tensors if not t.buffer)
    return weights | {t.name: np.asarray(weights[t.name] + values, weights[t.name].dtype) for t, values in noise}


def never_alone(inputs: NDArray[Any]) -> NDArray[Any]:
    """Double a batch of one for scoring, since a model that calls `squeeze()` would lose its batch axis."""
    return np.concatenate([inputs, inputs]) if len(inputs) == 1 else inputs
