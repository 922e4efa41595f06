"""Trains a PyTorch classifier with cross-entropy, on one thread or on a GPU."""

import copy
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from ..weights import SAFETENSORS_DTYPES, Weights
from .engine import Hyperparameters, Score, UnfitModel, describe_tensor, judge, require_scores, score_of

# On a CPU, small enough for the activations to stay in its cache.
_EVALUATION_BATCH = {"cpu": 64, "cuda": 1000}
# These layers have so few that a small batch would spend its time in Python.
_DENSE_LAYERS, _DENSE_BATCH = (torch.nn.Sequential, torch.nn.Flatten, torch.nn.Linear, torch.nn.ReLU), 512
_JUDGED_AT_ONCE = 2**20
_SAMPLES_IN_A_JOB = 512

_Step = Callable[[torch.Tensor], None]


class TorchEngine:
    def __init__(self, model: torch.nn.Module, data: DataSet, device: str = "cpu") -> None:
        self._pristine = model
        self._data = data
        self._device = device
        # With more threads, the order of sums and so the digest would depend on the machine's load.
        torch.set_num_threads(1)
        if device == "cuda":
            if not torch.cuda.is_available():
                raise UnfitModel(f"device is cuda, but PyTorch {torch.__version__} finds no GPU here")
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    def initialize(self) -> list[Tensor]:
        self._pristine.to(self._device)
        try:
            self._model = copy.deepcopy(self._pristine)
        except Exception as error:
            raise UnfitModel(f"each client needs its own copy of it, and copy.deepcopy fails: {error}") from None
        self._probe()
        if any(map(is_lazy, self._pristine.state_dict().values())):  # They got their shapes from the probe.
            self._pristine = self._model
        model = self._model = copy.deepcopy(self._pristine)
        self._is_all_weights = _is_all_weights(model)
        is_dense = all(type(module) in _DENSE_LAYERS for module in model.modules())
        self._evaluation_batch = max(_EVALUATION_BATCH[self._device], _DENSE_BATCH * is_dense)
        trained = {name for name, value in model.named_parameters(remove_duplicate=False) if value.requires_grad}
        frozen = {
            name: value.detach().cpu().numpy()
            for name, value in model.named_parameters(remove_duplicate=False)
            if name not in trained and _dtype_of(value) in SAFETENSORS_DTYPES
        }
        return [
            describe_tensor(name, getattr(value, "shape", ()), _dtype_of(value), name in trained, frozen.get(name))
            for name, value in model.state_dict().items()
        ]

    def get_parameters(self) -> Weights:
        return {name: value.cpu().numpy().copy(order="C") for name, value in self._model.state_dict().items()}

    def set_parameters(self, weights: Weights) -> None:
        # A fresh copy, or what a module keeps outside its weights would pass from client to client.
        if not self._is_all_weights:
            self._model = copy.deepcopy(self._pristine)
        for name, value in self._model.state_dict().items():
            value.copy_(torch.from_numpy(np.require(weights[name], requirements="W")))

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
                outputs = self._forward(inputs[batch])
                step(cross_entropy(outputs, labels[batch]))
                tally.add(outputs.detach(), samples.y[batch.numpy()])
        return score_of(tally.judged())

    def evaluate(self, samples: Samples, threads: int = 1) -> Score:
        self._model.eval()
        size = self._evaluation_batch
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        # A model may draw numbers even now. Pinned and put back, they change no training.
        with torch.random.fork_rng(devices=[]):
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
                tally.add(self._model(self._inputs(batch)), batch.y)
        return tally.judged()

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # One sample has no variance, so for such a batch BatchNorm goes by its running statistics.
        modules = self._model.modules() if len(inputs) == 1 else ()
        paused = [module.eval() for module in modules if isinstance(module, _BatchNorm) and module.training]
        outputs: torch.Tensor = self._model(inputs)
        for module in paused:
            module.train()
        return outputs

    def _inputs(self, samples: Samples) -> torch.Tensor:
        return torch.from_numpy(self._data.inputs(samples)).to(self._device)

    def _probe(self) -> None:
        inputs = self._inputs(self._data.train[np.zeros(2, int)])
        self._model.eval()
        try:
            with torch.no_grad():
                outputs = self._model(inputs)
        except Exception as error:
            raise UnfitModel(f"it fails on inputs of shape {list(inputs.shape)}: {error}") from error
        require_scores(tuple(outputs.shape) if torch.is_tensor(outputs) else type(outputs).__name__, self._data.classes)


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


def _is_all_weights(model: torch.nn.Module) -> bool:
    """Whether it is made of layers that are known to keep nothing else."""
    has_all_buffers = dict(model.named_buffers()).keys() <= model.state_dict().keys()
    return has_all_buffers and all(
        type(module).__module__.startswith(("torch.nn.modules.", f"{__package__}."))
        and not any(value for name, value in vars(module).items() if name.endswith("hooks") or name == "forward")
        for module in model.modules()
    )


def _dtype_of(value: object) -> str:
    return str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
