"""Trains a PyTorch classifier with cross-entropy, on one thread or on a GPU."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from fedwitness.chaincode.records import Tensor

from ..data.samples import DataSet, Samples
from ..randomness import seed_libraries
from ..weights import Weights
from .activations import ActivationRecorder
from .engine import (
    Hyperparameters,
    Score,
    UnfitModel,
    blaming_the_model,
    failure,
    in_training,
    judge,
    never_alone,
    score_of,
    spread,
)
from .outputs import Array, OutputFormat, detect_format, require_scores
from .pooling import DeterministicPooling
from .torch_state import TorchState

# On a CPU, small enough for the activations to stay in its cache.
_EVALUATION_BATCH = {"cpu": 64, "cuda": 1000}
# These layers have so few that a small batch would spend its time in Python.
_DENSE_LAYERS, _DENSE_BATCH = (torch.nn.Sequential, torch.nn.Flatten, torch.nn.Linear, torch.nn.ReLU), 512
_JUDGED_AT_ONCE = 2**20
_SAMPLES_IN_A_JOB = 512
_PLAIN_LOGITS = OutputFormat()

_Step = Callable[[torch.Tensor], None]


class TorchEngine:
    def __init__(self, model: torch.nn.Module, data: DataSet, device: str = "cpu", probe_size: int = 2) -> None:
        self._pristine = model
        self._data = data
        self._device = device
        self._probe_size = probe_size
        self._pooling: DeterministicPooling | None = None
        # With more threads, the order of sums and so the digest would depend on the machine's load.
        torch.set_num_threads(1)
        if device == "cuda":
            if not torch.cuda.is_available():
                raise UnfitModel(f"device is cuda, but PyTorch {torch.__version__} finds no GPU here")
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    def initialize(self) -> list[Tensor]:
        self._pristine.to(self._device)
        if any(map(is_lazy, self._pristine.state_dict(keep_vars=True).values())):
            self._materialize()
        self.state = TorchState(self._pristine)
        model = self._model
        is_dense = all(type(module) in _DENSE_LAYERS for module in model.modules())
        self._evaluation_batch = max(_EVALUATION_BATCH[self._device], _DENSE_BATCH * is_dense)
        tensors = self.state.describe()
        self._detect_formats(tensors)
        return tensors

    @property
    def _model(self) -> torch.nn.Module:
        return self.state.module if hasattr(self, "state") else self._pristine

    def get_parameters(self) -> Weights:
        return self.state.get_parameters()

    def set_parameters(self, weights: Weights) -> None:
        self.state.set_parameters(weights)

    def train(self, samples: Samples, settings: Hyperparameters, rng: np.random.Generator) -> Score:
        if not len(samples) or settings.epochs < 1:
            return Score()
        seed_libraries(rng)
        self._model.train()
        inputs, labels = (
            self._inputs(samples),
            torch.tensor(samples.y, dtype=torch.int64, device=self._device),
        )
        step = _stepper([parameter for parameter in self._model.parameters() if parameter.requires_grad], settings)
        for _ in range(settings.epochs):
            order, tally = rng.permutation(len(samples)), _Tally()
            for batch in torch.split(torch.from_numpy(order), int(settings.batch_size)):
                try:
                    outputs = self._training_logits(inputs[batch])
                    step(cross_entropy(outputs, labels[batch]))
                except Exception as error:
                    raise _failure(in_training(len(batch)), error) from error
                tally.add(outputs.detach(), samples.y[batch.numpy()])
        return score_of(tally.judged())

    def evaluate(self, samples: Samples, threads: int = 1) -> Score:
        self._model.eval()
        size = self._evaluation_batch
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        # A model may draw numbers even now. Pinned and put back, they change no training.
        with torch.random.fork_rng(devices=[]), blaming_the_model("in evaluation"):
            torch.default_generator.manual_seed(0)
            if threads == 1:
                return score_of(self._judge(batches))
            step = max(1, _SAMPLES_IN_A_JOB // size)
            parts = _pool(threads).map(self._judge, (batches[n : n + step] for n in range(0, len(batches), step)))
            return score_of([judged for part in parts for judged in part])

    def _judge(self, batches: list[Samples]) -> list[NDArray[np.float64]]:
        tally = _Tally()
        with torch.no_grad():
            for batch in batches:
                inputs = torch.from_numpy(never_alone(self._data.inputs(batch))).to(self._device)
                tally.add(self._logits(inputs, self._evaluation_format)[: len(batch)], batch.y)
        return tally.judged()

    def _training_logits(self, inputs: torch.Tensor) -> torch.Tensor:
        # One sample has no variance, so for such a batch BatchNorm goes by its running statistics.
        modules = self._model.modules() if len(inputs) == 1 else ()
        paused = [module.eval() for module in modules if isinstance(module, _BatchNorm) and module.training]
        with self._pooling or nullcontext():
            outputs = self._logits(inputs, self._training_format)
        for module in paused:
            module.train()
        return outputs

    def _logits(self, inputs: torch.Tensor, form: OutputFormat) -> torch.Tensor:
        recorder = ActivationRecorder() if form.is_recoverable else None
        with recorder or nullcontext():
            scores = form.select(self._model(inputs))
        require_scores(scores.shape, len(inputs), self._data.classes)
        recovered = recorder.logits_behind(scores) if recorder else None
        scores = scores if recovered is None else recovered
        # NumPy has no bfloat16, and float16 is too narrow for a logarithm's floor. Plain logits need none.
        if scores.dtype == torch.bfloat16 or (scores.dtype == torch.float16 and form != _PLAIN_LOGITS):
            scores = scores.float()
        logits: torch.Tensor = form.to_logits(torch, scores, is_recovered=recovered is not None)
        return logits

    def _inputs(self, samples: Samples) -> torch.Tensor:
        return torch.from_numpy(self._data.inputs(samples)).to(self._device)

    def _materialize(self) -> None:
        """Lazy layers get their shapes and first values from a forward pass."""
        self._run(self._inputs(self._data.train[np.zeros(2, int)]), is_training=False)
        if unused := [name for name, value in self._model.state_dict(keep_vars=True).items() if is_lazy(value)]:
            raise UnfitModel(f"{unused[0]!r} is lazy, and evaluation does not use it. Give that layer its sizes")

    def _detect_formats(self, tensors: list[Tensor]) -> None:
        """For each mode, since a model may add a softmax only in evaluation, or further outputs only in training."""
        weights = self.get_parameters()

        def detect(size: int, is_training: bool) -> OutputFormat:
            inputs = self._inputs(spread(self._data.train, size))

            def forward(weights: Weights) -> Any:
                self.set_parameters(weights)
                return self._run(inputs.clone(), is_training)

            return detect_format(_Probe(size, forward), weights, tensors, self._data.classes)

        self._evaluation_format = detect(2, is_training=False)
        pooling = DeterministicPooling() if torch.are_deterministic_algorithms_enabled() else None
        with pooling or nullcontext():
            self._training_format = detect(self._probe_size, is_training=True)
        self._pooling = pooling if pooling and pooling.was_needed else None  # It slows every operation a little.
        self.set_parameters(weights)

    def _run(self, inputs: torch.Tensor, is_training: bool) -> Any:
        (self._model.train if is_training else self._model.eval)()
        when = in_training(len(inputs)) if is_training else f"on inputs of shape {list(inputs.shape)}"
        try:
            with torch.set_grad_enabled(is_training):
                return self._model(inputs)
        except Exception as error:
            raise _failure(when, error) from error


@dataclass
class _Probe:
    size: int
    forward: Callable[[Weights], Any]

    def recover(self, weights: Weights, select: Callable[[Any], Any]) -> tuple[Any, Any]:
        with ActivationRecorder() as recorder:
            scores = select(self.forward(weights))
        return scores, recorder.logits_behind(scores)

    def as_array(self, value: Any) -> Array | None:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.detach().cpu().double().numpy() if is_float else None


class _Tally:
    """Judges outputs many batches at a time, but never holds them all: there may be 10,000 classes."""

    def __init__(self) -> None:
        self._outputs: list[torch.Tensor] = []
        self._labels: list[NDArray[np.int64]] = []
        self._judged: list[NDArray[Any]] = []

    def add(self, outputs: torch.Tensor, labels: NDArray[np.int64]) -> None:
        self._outputs.append(outputs)
        self._labels.append(labels)
        if len(self._outputs) * outputs.numel() >= _JUDGED_AT_ONCE:
            self._judge()

    def judged(self) -> list[NDArray[np.float64]]:
        self._judge()
        return self._judged

    def _judge(self) -> None:
        if self._outputs:
            self._judged.append(judge(torch.cat(self._outputs).cpu().numpy(), np.concatenate(self._labels)))
        self._outputs, self._labels = [], []


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Kept, since each new thread compiles its kernels anew."""
    return ThreadPoolExecutor(threads)


def _stepper(parameters: Sequence[torch.nn.Parameter], settings: Hyperparameters) -> _Step:
    rate = settings.learning_rate

    def by_hand(loss: torch.Tensor) -> None:
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None:
                    parameter.add_(gradient, alpha=-rate)

    if settings.optimizer == "sgd" and not settings.momentum:
        return by_hand  # The first call into torch.optim costs each process a second of imports.
    is_adam = settings.optimizer == "adam"
    optimizer = torch.optim.Adam(parameters, rate) if is_adam else torch.optim.SGD(parameters, rate, settings.momentum)

    def by_optimizer(loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()

    return by_optimizer


def _failure(when: str, error: Exception) -> UnfitModel:
    """PyTorch's own message advises to turn determinism off, which a user cannot do here."""
    operation, is_nondeterministic, _ = str(error).partition(" does not have a deterministic implementation")
    if not is_nondeterministic:
        return failure(when, error)
    return UnfitModel(
        f"PyTorch has no deterministic {operation}, so on a GPU one seed would not give one model."
        " Replace that operation, or set device: cpu"
    )
