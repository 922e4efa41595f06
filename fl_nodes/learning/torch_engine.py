"""Trains a PyTorch classifier with plain SGD and cross-entropy, on one thread."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from fedwitness.chaincode.records import Tensor

from ..data.samples import DataSet, Samples
from ..randomness import seed_libraries
from ..weights import SAFETENSORS_DTYPES, Weights
from .engine import Hyperparameters, Score, UnfitModel

# Small enough for the activations to stay in the CPU's cache.
_EVALUATION_BATCH = 100


class TorchEngine:
    _model: torch.nn.Module

    def __init__(self, build: Callable[[], object], data: DataSet) -> None:
        self._build = build
        self._data = data
        # With more threads, the order of sums and so the digest would depend on the machine's load.
        torch.set_num_threads(1)

    def initialize(self, rng: np.random.Generator) -> list[Tensor]:
        seed_libraries(rng)
        model = self._build()
        if not isinstance(model, torch.nn.Module):
            raise UnfitModel(f"it must return a torch.nn.Module, not {type(model).__name__}")
        try:
            self._model = copy.deepcopy(model)
        except Exception as error:
            raise UnfitModel(
                f"each client needs its own copy of it, and copy.deepcopy fails: {error}"
            ) from None
        self._probe()
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UnfitModel("it has no parameter to train")
        # Lazy layers get their shapes from the probe.
        self._pristine = self._model if any(map(is_lazy, model.state_dict().values())) else model
        model = self._model = copy.deepcopy(self._pristine)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        return [_describe(name, value, name not in parameters) for name, value in model.state_dict().items()]

    def get_parameters(self) -> Weights:
        return {name: value.numpy().copy(order="C") for name, value in self._model.state_dict().items()}

    def set_parameters(self, weights: Weights) -> None:
        # A fresh copy, or what a module keeps outside its weights would pass from client to client.
        self._model = copy.deepcopy(self._pristine)
        for name, value in self._model.state_dict().items():
            value.numpy()[...] = weights[name]

    def train(self, samples: Samples, settings: Hyperparameters, rng: np.random.Generator) -> Score:
        if not len(samples) or settings.epochs < 1:
            return Score()
        seed_libraries(rng)
        self._model.train()
        inputs, labels = self._inputs(samples), torch.tensor(samples.y, dtype=torch.int64)
        self._trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        for _ in range(settings.epochs):
            order = torch.from_numpy(rng.permutation(len(samples)))
            batches = torch.split(order, int(settings.batch_size))
            outputs = [self._step(inputs[b], labels[b], settings.learning_rate) for b in batches]
        return _score(torch.cat(outputs), labels[order])

    def evaluate(self, samples: Samples) -> Score:
        if not len(samples):
            return Score()
        self._model.eval()
        # A model may draw numbers even now. Pinned and put back, they change no training.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            starts = range(0, len(samples), _EVALUATION_BATCH)
            outputs = [self._model(self._inputs(samples[n : n + _EVALUATION_BATCH])) for n in starts]
            return _score(torch.cat(outputs), torch.tensor(samples.y, dtype=torch.int64))

    def _step(self, inputs: torch.Tensor, labels: torch.Tensor, learning_rate: float) -> torch.Tensor:
        # One sample has no variance, so for such a batch BatchNorm goes by its running statistics.
        paused = (
            [m for m in self._model.modules() if isinstance(m, _BatchNorm) and m.training]
            if len(labels) == 1
            else []
        )
        for module in paused:
            module.eval()
        outputs: torch.Tensor = self._model(inputs)
        for module in paused:
            module.train()
        loss = cross_entropy(outputs, labels)
        gradients = torch.autograd.grad(loss, self._trainable, allow_unused=True)
        # By hand, because the first call into torch.optim costs each process a second of imports.
        with torch.no_grad():
            for parameter, gradient in zip(self._trainable, gradients, strict=True):
                if gradient is not None:
                    parameter.add_(gradient, alpha=-learning_rate)
        return outputs.detach()

    def _inputs(self, samples: Samples) -> torch.Tensor:
        inputs = torch.from_numpy(samples.x.astype(np.float32, order="C"))
        return inputs.sub_(self._data.mean).div_(self._data.std)

    def _probe(self) -> None:
        inputs = self._inputs(self._data.train[:1]).repeat_interleave(2, dim=0)
        self._model.eval()
        try:
            with torch.no_grad():
                outputs = self._model(inputs)
        except Exception as error:
            raise UnfitModel(f"it fails on inputs of shape {list(inputs.shape)}: {error}") from error
        if not isinstance(outputs, torch.Tensor) or outputs.shape != (2, self._data.classes):
            given = list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            raise UnfitModel(
                f"for 2 inputs it must give scores of shape [2, {self._data.classes}], not {given}"
            )


def _describe(name: str, value: object, is_buffer: bool) -> Tensor:
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    if not isinstance(value, torch.Tensor) or dtype not in SAFETENSORS_DTYPES:
        raise UnfitModel(f"its state {name!r} is {dtype}, which a model file cannot hold")
    is_buffer = is_buffer or not value.is_floating_point()
    return Tensor.model_validate(
        {"name": name, "shape": list(value.shape), "dtype": dtype, "buffer": is_buffer}
    )


def _score(outputs: torch.Tensor, labels: torch.Tensor) -> Score:
    # argmax takes a NaN for the highest score, which would be right one time in ten.
    right = (outputs.argmax(dim=1) == labels) & ~outputs.isnan().any(dim=1)
    return Score(int(right.sum()) / len(labels), float(cross_entropy(outputs.double(), labels)))
