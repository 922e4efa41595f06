"""The model as an attack on a node gets it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import Engine, Loss, Score
from fedwitness.fl_nodes.weights import Weights, with_update


@dataclass(frozen=True)
class TaskModel:
    """What is needed to run a task's model. `engine` builds it in this process on first use."""

    engine: Callable[[], Engine]
    data: DataSet
    tensors: Sequence[Tensor]
    frozen: Sequence[Tensor] = ()


class ModelAccess:
    """Runs the round's global model. With `update`, each method runs that model plus the update."""

    def __init__(self, model: TaskModel, base: Weights) -> None:
        self._model = model
        self._base = base
        #: Whether the engine now holds other weights than before.
        self.was_run = False

    @property
    def input_mean(self) -> Sequence[float]:
        """What `inputs` subtracts: one number, or one for each channel."""
        return tuple(self._model.data.mean)

    @property
    def input_std(self) -> Sequence[float]:
        """What `inputs` then divides by."""
        return tuple(self._model.data.std)

    @property
    def features(self) -> Sequence[str]:
        """What each column of a CSV table's `samples.x` stands for, such as "the column age". Otherwise empty."""
        data = self._model.data
        return tuple(phrase for phrase in data.meaning[: len(data.feature_mean)] if not meaning.is_output(phrase))

    @property
    def feature_mean(self) -> Sequence[float]:
        """What a reader has already subtracted from `samples.x`: one number for each feature or sensor, or else 0."""
        return tuple(self._model.data.feature_mean) or (0.0,)

    @property
    def feature_std(self) -> Sequence[float]:
        """What it has then divided by, or else 1."""
        return tuple(self._model.data.feature_std) or (1.0,)

    @property
    def target_mean(self) -> Sequence[float]:
        """What regression subtracts from each column of `samples.y`, to get the `y` of a loss. Otherwise 0."""
        return tuple(self._model.data.target_mean) or (0.0,)

    @property
    def target_std(self) -> Sequence[float]:
        """What it then divides by. Otherwise 1."""
        return tuple(self._model.data.target_std) or (1.0,)

    @property
    def vocabulary(self) -> Sequence[str]:
        """For text, the token that each number in `samples.x` stands for. Otherwise empty."""
        return tuple(self._model.data.vocabulary)

    def inputs(self, samples: Samples) -> NDArray[Any]:
        """Return the samples' `x`, scaled as the model takes it."""
        return self._model.data.inputs(samples)

    def module(self, update: Weights | None = None) -> Any:
        """Return a private copy of the model in its own library. A `torch.nn.Module` is in evaluation mode."""
        module, torch = self._engine(update).module(), sys.modules.get("torch")
        if torch and isinstance(module, torch.nn.Module):
            module.eval()
        return module

    def loss(self, module: Any, x: Any, y: Any) -> Any:
        """Return the task's loss of a batch of PyTorch tensors, whatever form the module's outputs have."""
        if not hasattr(engine := self._model.engine(), "loss"):
            raise ValueError("the task's loss is at hand only for a PyTorch model")
        return engine.loss(module, x, y)

    def gradients(self, samples: Samples, update: Weights | None = None, *, loss: Loss | None = None) -> Weights:
        """Return the mean gradient for each trained tensor: of the task's loss, or of `loss(module, x, y)`."""
        return self._engine(update).gradients(samples, loss)

    def evaluate(self, samples: Samples, update: Weights | None = None) -> Score:
        return self._engine(update).evaluate(samples)

    def _engine(self, update: Weights | None) -> Engine:
        base, engine, self.was_run = self._base, self._model.engine(), True
        engine.set_parameters(base | with_update(base, update or {}, base, self._model.tensors))
        return engine
