"""Trains a PyTorch classifier with cross-entropy, on one thread or on a GPU."""

import copy
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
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

from ..data.samples import Samples
from ..randomness import seed_libraries
from ..weights import Weights
from .activations import ActivationRecorder
from .engine import (
    Correction,
    EngineSetup,
    Hyperparameters,
    Loss,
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
from .torch_steps import stepper

# On a CPU, small enough for the activations to stay in its cache.
_EVALUATION_BATCH = {"cpu": 64, "cuda": 1000}
# These layers have so few that a small batch would spend its time in Python.
_DENSE_LAYERS, _DENSE_BATCH = (torch.nn.Sequential, torch.nn.Flatten, torch.nn.Linear, torch.nn.ReLU), 512
_JUDGED_AT_ONCE = 2**20
_SAMPLES_IN_A_JOB = 512
_PLAIN_LOGITS = OutputFormat()


class TorchEngine:
    def __init__(self, model: torch.nn.Module, setup: EngineSetup) -> None:
        self._pristine = model
        self._setup = setup
        self._data = setup.data
        self._device = device = setup.device
        # Token numbers stay as they are. Other inputs must match a first layer that is in bfloat16.
        first = next((value for value in model.parameters() if not is_lazy(value) and value.ndim > 1), None)
        self._takes_bfloat16 = first is not None and first.dtype == torch.bfloat16 and not setup.data.vocabulary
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

    def require(self, settings: Hyperparameters, *, corrects_gradients: bool, needs_settings: bool = False) -> None:
        self._setup.augmenter(settings)

    def train(
        self,
        samples: Samples,
        settings: Hyperparameters,
        rng: np.random.Generator,
        *,
        correction: Correction | None = None,
        loss: Loss | None = None,
    ) -> Score:
        if not settings.step_count(len(samples)):
            return Score()
        augment = self._setup.augmenter(settings)
        seed_libraries(rng)
        self._model.train()
        inputs, labels = self._data.inputs(samples), samples.y.astype(np.int64)
        all_x, all_y = self._tensor(inputs), torch.from_numpy(labels).to(self._device)
        step = stepper(self.state.trained_parameters(), settings, correction)
        first_scored, tally, own_losses = settings.first_scored_step(len(samples)), _Tally(), []
        for number, batch in enumerate(settings.batches(len(samples), rng)):
            try:
                places = torch.from_numpy(batch)
                # Copied into PyTorch's aligned memory, since the last bits of a product may depend on alignment.
                x = self._tensor(augment(inputs[batch], rng)).clone() if settings.augment else all_x[places]
                y = all_y[places]
                with self._training_pass(len(batch)):
                    outputs = None if loss else self._logits(x, self._training_format)
                    value = loss(self._model, x, y) if loss else cross_entropy(outputs, y)
                step(value)
            except Exception as error:
                raise _failure(in_training(len(batch)), error) from error
            if number >= first_scored and outputs is None:
                own_losses += [value.item()] * len(batch)
            elif number >= first_scored:
                tally.add(outputs.detach(), labels[batch])
        return Score(loss=float(np.mean(own_losses))) if loss else score_of(tally.judged())

    def module(self) -> torch.nn.Module:
        with blaming_the_model("to be copied"):
            return copy.deepcopy(self._model)

    def gradients(self, samples: Samples, loss: Loss | None = None) -> Weights:
        self._model.eval()
        parameters, size = self.state.trained_parameters(), self._setup.probe_size
        means = {name: np.zeros(parameter.shape, np.float32) for name, parameter in parameters.items()}
        with torch.random.fork_rng(devices=[]), blaming_the_model("to give gradients"):
            torch.default_generator.manual_seed(0)
            for batch in (samples[start : start + size] for start in range(0, len(samples), size)):
                x = self._tensor(never_alone(self._data.inputs(batch)))
                y = torch.from_numpy(never_alone(batch.y.astype(np.int64))).to(self._device)
                value = loss(self._model, x, y) if loss else cross_entropy(self._logits(x, self._evaluation_format), y)
                found = torch.autograd.grad(value, list(parameters.values()), allow_unused=True)
                for mean, gradient in zip(means.values(), found, strict=True):
                    if gradient is not None:
                        mean += len(batch) / len(samples) * gradient.to_dense().float().cpu().numpy()
        return means

    def evaluate(self, samples: Samples, threads: int = 1, *, all_metrics: bool = False) -> Score:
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
                inputs = self._tensor(never_alone(self._data.inputs(batch)))
                tally.add(self._logits(inputs, self._evaluation_format)[: len(batch)], batch.y)
        return tally.judged()

    @contextmanager
    def _training_pass(self, batch_size: int) -> Iterator[None]:
        # One sample has no variance, so for such a batch BatchNorm goes by its running statistics.
        modules = self._model.modules() if batch_size == 1 else ()
        paused = [module.eval() for module in modules if isinstance(module, _BatchNorm) and module.training]
        with self._pooling or nullcontext():
            yield
        for module in paused:
            module.train()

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
        return self._tensor(self._data.inputs(samples))

    def _tensor(self, inputs: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(inputs).to(self._device, torch.bfloat16 if self._takes_bfloat16 else None)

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
            self._training_format = detect(self._setup.probe_size, is_training=True)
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


def _failure(when: str, error: Exception) -> UnfitModel:
    """PyTorch's own message advises to turn determinism off, which a user cannot do here."""
    operation, is_nondeterministic, _ = str(error).partition(" does not have a deterministic implementation")
    if not is_nondeterministic:
        return failure(when, error)
    return UnfitModel(
        f"PyTorch has no deterministic {operation}, so on a GPU one seed would not give one model."
        " Replace that operation, or set device: cpu"
    )
