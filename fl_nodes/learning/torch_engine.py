"""Trains and scores a PyTorch model, on one thread or on a GPU."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..objectives.base import Objective
from ..randomness import seed_libraries
from ..weights import Weights
from .activations import ActivationRecorder
from .engine import (
    Correction,
    EngineSetup,
    GradientNoise,
    Hyperparameters,
    Loss,
    Score,
    Trace,
    UnfitModel,
    blaming_the_model,
    failure,
    in_training,
    never_alone,
    spread,
)
from .outputs import Array, OutputFormat, detect_format, require_scores
from .pooling import DeterministicPooling
from .scoring import Scorer
from .torch_dp import DpSgdTraining
from .torch_state import TorchState
from .torch_steps import Stepper
from .torch_structure import trace_of
from .torch_tally import BufferedTally, kept
from .torch_tuning import LARGEST_CPU_BATCH, tune

_SAMPLES_IN_A_JOB = 512
# A prime, so that few models have another axis of this length that could be taken for the batch.
_PRIVATE_TRIAL_BATCH = 7
_PLAIN_LOGITS = OutputFormat()


class TorchEngine:
    """The `Engine` for a `torch.nn.Module`."""

    def __init__(self, model: torch.nn.Module, setup: EngineSetup) -> None:
        self._built: torch.nn.Module | None = model
        self._setup = setup
        self._data = setup.data
        self._objective = setup.objective
        self._scorer = Scorer(setup.objective, setup.data, "loss", partial(_loss_of, setup.objective, setup.device))
        self._device = device = setup.device
        # Token numbers stay as they are. Other inputs must match a first layer that is in bfloat16.
        first = next((value for value in model.parameters() if not is_lazy(value) and value.ndim > 1), None)
        self._takes_bfloat16 = first is not None and first.dtype == torch.bfloat16 and not setup.data.vocabulary
        self._pooling: DeterministicPooling | None = None
        # With more threads, the order of sums and so the digest would depend on the machine's load.
        torch.set_num_threads(1)
        if device == "cuda":
            if not torch.cuda.is_available():
                raise UnfitModel(f"device is cuda, but PyTorch {torch.__version__} finds no GPU here", "device")
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    def initialize(self) -> list[Tensor]:
        self._model.to(self._device)
        if any(map(is_lazy, self._model.state_dict(keep_vars=True).values())):
            self._materialize()
        self.state, self._built = TorchState(self._model, self._setup.may_train_privately), None
        tensors, weights = self.state.describe(), self.get_parameters()
        self._detect_formats(weights, tensors)
        self.set_parameters(weights)
        self._tune(max(values.nbytes for values in weights.values()) if weights else 0)
        self.set_parameters(weights)
        with self._evaluating():
            self._scorer.check_before_training(self.predict)
        self.set_parameters(weights)
        return tensors

    @property
    def _model(self) -> torch.nn.Module:
        return self.state.module if self._built is None else self._built

    def trace(self) -> Trace:
        def scores(outputs: Any, is_training: bool) -> Any:
            return (self._training_format if is_training else self._evaluation_format).select(outputs)

        return trace_of(self.module(), torch.ones_like(self._inputs(self._data.train[np.zeros(2, int)])), scores)

    def get_parameters(self) -> Weights:
        return self.state.get_parameters()

    def view_parameters(self) -> Weights:
        return self.state.view_parameters()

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
        targets = self._objective.encode(samples.y, self._data)
        all_y = torch.from_numpy(targets).to(self._device)
        # A few steps on much data need only their own samples scaled.
        is_whole = settings.step_count(len(samples)) * settings.batch_size >= len(samples) and not settings.augment
        all_x = self._inputs(samples) if is_whole else None
        stepper = Stepper(self.state.trained_parameters(), settings, correction)
        first_scored, tally = settings.first_scored_step(len(samples)), BufferedTally(self._objective)
        for number, batch in enumerate(settings.batches(len(samples), rng)):
            try:
                places = torch.from_numpy(batch).to(self._device)
                if all_x is not None:
                    x = all_x.index_select(0, places)
                else:  # Copied into PyTorch's aligned memory, since the last bits of a product may depend on alignment.
                    x = self._tensor(augment(self._data.inputs(samples[batch]), rng)).clone()
                with self._training_pass(len(batch)), nullcontext() if loss else self._tuning.pooling(is_training=True):
                    value, outputs = self._loss(x, all_y.index_select(0, places), self._training_format, loss)
                stepper.descend(value)
            except Exception as error:
                raise _failure(in_training(len(batch)), error) from error
            if number >= first_scored:
                if loss or self._scorer.has_own_loss:
                    tally.add_loss(value.item(), targets[batch])
                if outputs is not None:
                    tally.add_tensor(outputs, targets[batch])
        return tally.score()

    def require_private(self) -> None:
        self._dp_sgd.require_separate_records()

    def train_privately(
        self,
        samples: Samples,
        settings: Hyperparameters,
        noise: GradientNoise,
        *,
        correction: Correction | None = None,
        loss: Loss | None = None,
    ) -> None:
        if not settings.step_count(len(samples)):
            return
        augment, rng = self._setup.augmenter(settings), noise.random.generator()
        inputs, targets = self._data.inputs(samples), self._targets(samples)

        def batch_at(places: NDArray[np.int64]) -> tuple[torch.Tensor, torch.Tensor]:
            return self._tensor(augment(inputs[places], rng)).clone(), targets[torch.from_numpy(places)]

        stepper = Stepper(self.state.trained_parameters(), settings, correction)
        try:
            with self._pooling or nullcontext():
                self._dp_sgd.train(self._model, stepper, batch_at, len(samples), settings, noise, loss)
        except Exception as error:
            raise _failure("in training with dp-sgd", error) from error

    @cached_property
    def _dp_sgd(self) -> DpSgdTraining:
        def logits(model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
            return self._logits(inputs, self._training_format, model)

        trial = spread(self._data.train, _PRIVATE_TRIAL_BATCH)
        if self._objective.targets == "classes":  # So that a loss's weight on a rare class shows.
            trial = Samples(trial.x, np.arange(len(trial)) % self._data.classes)
        return DpSgdTraining(self.state.as_built, logits, self._objective, (self._inputs(trial), self._targets(trial)))

    def _targets(self, samples: Samples) -> torch.Tensor:
        return torch.from_numpy(self._objective.encode(samples.y, self._data)).to(self._device)

    def arithmetic(self) -> dict[str, str]:
        is_gpu = self._device == "cuda"
        return {
            "torch": str(torch.__version__),
            "device": torch.cuda.get_device_name() if is_gpu else torch.backends.cpu.get_cpu_capability(),
            "output format": repr((self._training_format, self._evaluation_format)),
            "scoring batch": str(self._evaluation_batch),
        }

    def module(self) -> torch.nn.Module:
        with blaming_the_model("to be copied"):
            return self.state.copy()

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        """Run the model in evaluation mode on scaled inputs. The result has gradients."""
        with self._evaluating():
            inputs = inputs.to(self._device, torch.bfloat16 if self._takes_bfloat16 else None)
            return self._logits(inputs, self._evaluation_format)

    def loss(self, module: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> Any:
        """Return the task's loss of a batch, for the model or a copy of it, in the mode that it is in."""
        inputs = inputs.to(self._device, torch.bfloat16 if self._takes_bfloat16 else None)
        form = self._training_format if module.training else self._evaluation_format
        return self._objective.loss(self._logits(inputs, form, module), targets.to(self._device))

    def gradients(self, samples: Samples, loss: Loss | None = None) -> Weights:
        parameters, size = self.state.trained_parameters(), self._setup.probe_size
        means = {name: np.zeros(parameter.shape, np.float32) for name, parameter in parameters.items()}
        targets = self._objective.encode(samples.y, self._data)
        total = self._objective.count(targets)
        with self._evaluating(), blaming_the_model("to give gradients"):
            torch.default_generator.manual_seed(0)
            for batch in (slice(start, start + size) for start in range(0, len(samples), size)):
                x = self._tensor(never_alone(self._data.inputs(samples[batch])))
                y = torch.from_numpy(never_alone(targets[batch])).to(self._device)
                value, _ = self._loss(x, y, self._evaluation_format, loss)
                share = self._objective.count(targets[batch]) / total
                found = torch.autograd.grad(value, list(parameters.values()), allow_unused=True)
                for mean, gradient in zip(means.values(), found, strict=True):
                    if gradient is not None:
                        mean += share * gradient.to_dense().float().cpu().numpy()
        return means

    def evaluate(self, samples: Samples, threads: int = 1, *, all_metrics: bool = False) -> Score:
        threads = threads if self._scores_side_by_side else 1
        with self._evaluating():
            return self._scorer.score(samples, partial(self.predict, threads=threads), all_metrics)

    def _evaluating(self) -> AbstractContextManager[Any]:
        """Switch to evaluation mode. A model may draw numbers even then, so the generator is put back afterwards."""
        self._model.eval()
        restoring: AbstractContextManager[Any] = torch.random.fork_rng(devices=[])
        return restoring

    def predict(self, samples: Samples, threads: int = 1) -> Iterator[NDArray[Any]]:
        """Yield the logits of each batch. The batches are the same for any number of threads."""
        self._model.eval()
        torch.default_generator.manual_seed(0)
        size = self._evaluation_batch
        job = size * max(1, self._scorer.batch_size(_SAMPLES_IN_A_JOB) // size)
        running: deque[Future[list[NDArray[Any]]]] = deque()
        for start in range(0, len(samples), job):
            if threads == 1:
                yield from self._predict_job(samples[start : start + job])
                continue
            running.append(_pool(threads).submit(self._predict_job, samples[start : start + job]))
            if len(running) > 2 * threads:  # More would only fill the memory with outputs.
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()

    def _predict_job(self, samples: Samples) -> list[NDArray[Any]]:
        size, outputs = self._evaluation_batch, []
        with torch.no_grad(), blaming_the_model("in evaluation"):
            for batch in (samples[start : start + size] for start in range(0, len(samples), size)):
                inputs = self._tensor(never_alone(self._data.inputs(batch)))
                with self._tuning.pooling(is_training=False):
                    logits = self._logits(inputs, self._evaluation_format)
                outputs.append(kept(logits)[: len(batch)])
        return outputs

    def _loss(
        self, x: torch.Tensor, y: torch.Tensor, form: OutputFormat, own: Loss | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return a batch's loss and its logits. An `own` loss runs the model itself, so it leaves no logits."""
        if own:
            return own(self._model, x, y), None
        outputs = self._logits(x, form)
        return self._objective.loss(outputs, y), outputs

    @contextmanager
    def _training_pass(self, batch_size: int) -> Iterator[None]:
        # One sample has no variance, so for such a batch BatchNorm goes by its running statistics.
        modules = self._model.modules() if batch_size == 1 else ()
        paused = [module.eval() for module in modules if isinstance(module, _BatchNorm) and module.training]
        with self._pooling or nullcontext():
            yield
        for module in paused:
            module.train()

    def _logits(self, inputs: torch.Tensor, form: OutputFormat, model: torch.nn.Module | None = None) -> torch.Tensor:
        recorder = ActivationRecorder() if form.is_recoverable else None
        with recorder or nullcontext():
            scores = form.select((self._model if model is None else model)(inputs))
        require_scores(scores.shape, len(inputs), self._scorer.spec)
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
        """Give lazy layers their shapes and first values, by a forward pass."""
        self._run(self._inputs(self._data.train[np.zeros(2, int)]), is_training=False)
        if unused := [name for name, value in self._model.state_dict(keep_vars=True).items() if is_lazy(value)]:
            raise UnfitModel(f"{unused[0]!r} is lazy, and evaluation does not use it. Give that layer its sizes")

    def _detect_formats(self, weights: Weights, tensors: list[Tensor]) -> None:
        """Find the outputs' format in each mode: a model may add a softmax or further outputs in only one."""

        def detect(size: int, is_training: bool) -> OutputFormat:
            inputs = self._inputs(spread(self._data.train, size))

            def forward(weights: Weights) -> Any:
                self.set_parameters(weights)
                return self._run(inputs.clone(), is_training)

            return detect_format(_Probe(size, forward), weights, tensors, self._scorer.spec)

        self._evaluation_format = detect(2, is_training=False)
        pooling = DeterministicPooling() if torch.are_deterministic_algorithms_enabled() else None
        with pooling or nullcontext():
            self._training_format = detect(self._setup.probe_size, is_training=True)
        self._pooling = pooling if pooling and pooling.was_needed else None  # It slows every operation a little.

    def _tune(self, largest_weight: int) -> None:
        rows = np.random.default_rng(0).integers(len(self._data.train), size=LARGEST_CPU_BATCH)

        def forward(size: int, is_training: bool) -> torch.Tensor:
            (self._model.train if is_training else self._model.eval)()
            form = self._training_format if is_training else self._evaluation_format
            return self._logits(self._inputs(self._data.train[rows[:size]]), form)

        with self._evaluating():
            norms = (layer for layer in self._model.modules() if isinstance(layer, _BatchNorm))
            uses_its_batch = any(layer.training or layer.running_mean is None for layer in norms)
            self._tuning = tune(forward, largest_weight, self._setup.probe_size, self._device, uses_its_batch)
        self._evaluation_batch = self._scorer.batch_size(self._tuning.scoring_batch)
        self._scores_side_by_side = self.state.only_reads_to_score and not self._tuning.draws_numbers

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

    def shape_of(self, value: Any) -> tuple[int, ...] | None:
        return tuple(value.shape) if isinstance(value, torch.Tensor) and value.is_floating_point() else None

    def rows(self, tensor: Any, width: int, most: int) -> Array:
        return np.asarray(tensor.detach().reshape(-1, width)[:most].cpu().double())


def _loss_of(objective: Objective, device: str, outputs: NDArray[Any], targets: NDArray[Any]) -> float:
    """Apply the objective's loss to arrays, and check that a model could be trained with it."""
    with torch.enable_grad():
        logits = torch.tensor(outputs, device=device, requires_grad=True).clone()
        value = objective.loss(logits, torch.tensor(targets, device=device))
    if not (isinstance(value, torch.Tensor) and value.numel() == 1 and value.requires_grad):
        raise ValueError("`loss` must return a tensor of one number, the batch's mean, that has a gradient")
    return value.item()


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Return a lasting pool, since each new thread compiles its kernels anew."""
    # After a fork, the first such call rebuilds a pool of PyTorch's, with no lock. Each new thread makes one.
    torch.set_num_threads(1)
    return ThreadPoolExecutor(threads)


def _failure(when: str, error: Exception) -> UnfitModel:
    """Word an error for the user. PyTorch advises to turn determinism off, which cannot be done here."""
    operation, is_nondeterministic, _ = str(error).partition(" does not have a deterministic implementation")
    if not is_nondeterministic:
        return failure(when, error)
    return UnfitModel(
        f"PyTorch has no deterministic {operation}, so on a GPU one seed would not give one model."
        " Replace that operation, or set device: cpu"
    )
