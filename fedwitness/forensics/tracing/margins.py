"""The margin of a class on some inputs, and its mean gradient along a round's step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.learning.engine import never_alone
from fedwitness.fl_nodes.weights import Weights, numpy_dtype

from ...errors import InputError

_BATCH = 128
_POINTS = (1, 2, 4, 8, 16, 32)
# A gradient is good enough once it gives a step's change of the margin to within this share, plus so many logits.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 0.02, 0.02


class Network(Protocol):
    """A task's PyTorch model."""

    @property
    def module(self) -> torch.nn.Module:
        """The module that `logits` runs. `set_parameters` may replace it."""

    def set_parameters(self, weights: Weights) -> None:
        """Take on the tensors of a round's file."""

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return each class's logit for scaled inputs, in evaluation mode and with gradients."""


class Margins:
    """Measures margins at any state of a model. `tensors` are those of a state, and `model` has all the others.

    The margin of an input is the logit of the class `y`, less the log-sum-exp of the others: that class's log-odds.
    """

    def __init__(self, network: Network, tensors: Sequence[Tensor], model: Weights) -> None:
        self._network, self._model = network, model
        ends = pairwise(accumulate((math.prod(tensor.shape) for tensor in tensors), initial=0))
        self._places = [(tensor, slice(*span)) for tensor, span in zip(tensors, ends, strict=True)]

    def logits(self, state: Vector, x: NDArray[Any]) -> NDArray[np.float64]:
        self._move_to(state)
        with torch.no_grad():
            logits = np.concatenate([self._logits(x[rows]).numpy() for rows in _batches(len(x))])
        if not np.isfinite(logits).all():
            raise InputError("a global model of this run gives NaN or infinity for these inputs, so it has no margin")
        return logits

    def mean(self, state: Vector, samples: Samples) -> float:
        return float(log_odds(torch.from_numpy(self.logits(state, samples.x)), samples.y).mean())

    def slope(self, start: Vector, end: Vector, samples: Samples, change: float) -> Vector:
        """Return the mean gradient from `start` to `end`, from as many points as it takes to give the `change`."""
        step = end - start
        for count in _POINTS:
            places, weights = np.polynomial.legendre.leggauss(count)
            slope = np.zeros(len(step))
            for place, weight in zip((places + 1) / 2, weights / 2, strict=True):
                slope += weight * self._gradient(start + place * step, samples)
            if abs(slope @ step - change) <= _RELATIVE_ERROR * abs(change) + _ABSOLUTE_ERROR:
                break
        return slope

    def logit_gradients(self, state: Vector, x: NDArray[Any], label: int) -> Iterator[Vector]:
        """Yield, for each input, the gradient of a class's logit less the mean logit, over the trained values."""
        self._move_to(state)
        for row in range(len(x)):
            with torch.enable_grad():
                (logits,) = self._logits(x[row : row + 1])
                gradient = self._gradient_of(logits[label] - logits.mean(), {})
            yield gradient

    def _gradient(self, state: Vector, samples: Samples) -> Vector:
        self._move_to(state)
        statistics, gradient = _RunningStatistics(), np.zeros(len(state))
        for rows in _batches(len(samples)):
            with torch.enable_grad(), statistics:
                margin = log_odds(self._logits(samples.x[rows]), samples.y[rows]).sum() / len(samples)
            gradient += self._gradient_of(margin, statistics.leaves)
        return gradient

    def _gradient_of(self, value: torch.Tensor, stand_ins: Mapping[int, torch.Tensor]) -> Vector:
        own = self._network.module.state_dict(keep_vars=True)
        leaves = [(stand_ins.get(id(own[tensor.name]), own[tensor.name]), part) for tensor, part in self._places]
        leaves, gradient = [pair for pair in leaves if pair[0].requires_grad], np.zeros(self._places[-1][1].stop)
        found = torch.autograd.grad(value, [leaf for leaf, _ in leaves], allow_unused=True)
        for values, (_, part) in zip(found, leaves, strict=True):
            if values is not None:
                gradient[part] = values.to_dense().double().cpu().numpy().ravel()
        return gradient

    def _logits(self, x: NDArray[Any]) -> torch.Tensor:
        return self._network.logits(torch.tensor(never_alone(x)))[: len(x)].double().cpu()

    def _move_to(self, state: Vector) -> None:
        moved = {t.name: state[part].reshape(t.shape).astype(numpy_dtype(t.dtype)) for t, part in self._places}
        self._network.set_parameters(self._model | moved)


class _RunningStatistics(TorchFunctionMode):
    """While entered, gives BatchNorm's running statistics gradients, which PyTorch's own kernel does not."""

    def __init__(self) -> None:
        super().__init__()
        #: For each buffer, by its id, the tensor that takes its gradient.
        self.leaves: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is functional.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if training or running_mean is None or running_var is None:
            return functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        mean, variance = (
            self.leaves.setdefault(id(b), b.detach().requires_grad_()) for b in (running_mean, running_var)
        )
        scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        by_channel = (-1,) + (1,) * (input.ndim - 2)
        return torch.addcmul(shift.reshape(by_channel), input, scale.reshape(by_channel)).to(input.dtype)


def log_odds(logits: torch.Tensor, classes: NDArray[Any]) -> torch.Tensor:
    """Return each row's margin for its own class in `classes`."""
    chosen = torch.tensor(classes, dtype=torch.int64)[:, None]
    return logits.gather(1, chosen)[:, 0] - logits.scatter(1, chosen, -math.inf).logsumexp(1)


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, count, _BATCH))
