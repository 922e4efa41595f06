"""Runs the task's model for an attack on privacy, on inputs of the attack's own."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import Engine
from fedwitness.fl_nodes.objectives.base import Objective
from fedwitness.fl_nodes.weights import Weights

_BATCH = 256


def unscaled(data: DataSet, inputs: NDArray[Any]) -> NDArray[Any]:
    """Undo `data.inputs`."""
    if data.vocabulary:
        return inputs
    by_channel = (-1,) + (1,) * (inputs.ndim - 2)
    return np.asarray(inputs * np.reshape(data.std, by_channel) + np.reshape(data.mean, by_channel))


class ObservedModel:
    """The task's model in evaluation mode. Inputs are scaled as the model takes them.

    It starts with the first global model that the observer holds, or else with zeros. Only a PyTorch model runs.
    """

    def __init__(self, engine: Engine, objective: Objective, data: DataSet) -> None:
        self._engine: Any = engine
        self._encode: Callable[[NDArray[Any]], NDArray[Any]] = lambda y: objective.encode(y, data)
        self._unscale, self._tokens = partial(unscaled, data), len(data.vocabulary)
        self.objective = objective
        self.input_shape = data.input_shape
        #: The number of outputs.
        self.classes = data.classes

    def load(self, weights: Weights, change: Weights | None = None) -> None:
        """Set the model's weights to a global model, plus an update's `change` if given."""
        moved = {name: (weights[name] + delta).astype(weights[name].dtype) for name, delta in (change or {}).items()}
        self._engine.set_parameters(weights | {name: np.asarray(values) for name, values in moved.items()})

    def random_inputs(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        """Draw standard normal inputs, or random tokens for a model of text."""
        shape = (count, *self.input_shape)
        return rng.integers(self._tokens, size=shape) if self._tokens else rng.standard_normal(shape, np.float32)

    def random_targets(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        """Draw a `y` of the kind that the objective takes."""
        if self.objective.targets in ("numbers", "labels"):
            return rng.integers(2, size=(count, self.classes)).astype(np.float32)
        return rng.integers(
            self.classes, size=(count, *(self.input_shape if self.objective.targets == "tokens" else ()))
        )

    def gradients(self, inputs: NDArray[Any], y: NDArray[Any]) -> Weights:
        """Return the gradient of the mean loss for each trained tensor."""
        gradients: Weights = self._engine.gradients(Samples(self._unscale(inputs), y))
        return gradients

    @cached_property
    def _torch_engine(self) -> Any:
        if not hasattr(self._engine, "logits"):
            raise ValueError("it needs a PyTorch model")
        return self._engine

    def parameters(self) -> dict[str, Any]:
        """Return the trained parameters by name, as PyTorch tensors. They are valid until the next `load`."""
        return dict(self._torch_engine.state.trained_parameters())

    def logits(self, inputs: Any) -> Any:
        """Run the model on a PyTorch tensor. The result has gradients."""
        return self._torch_engine.logits(inputs)

    def losses(self, inputs: NDArray[Any], y: NDArray[Any]) -> NDArray[np.float64]:
        """Return each sample's loss."""
        import torch

        losses = []
        for rows in np.array_split(np.arange(len(y)), -(-len(y) // _BATCH)):
            with torch.no_grad():
                # Two rows at least, since a model that calls `squeeze()` would lose the batch axis of one.
                outputs = self.logits(torch.from_numpy(inputs[np.resize(rows, max(2, len(rows)))]))
            metrics = self.objective.sample_metrics(outputs.cpu().numpy()[: len(rows)], self._encode(y[rows]))
            if np.shape(metrics.get("loss", ())) != rows.shape:
                raise ValueError("it needs an objective whose sample_metrics gives one loss for each sample")
            losses.append(metrics["loss"])
        return np.concatenate(losses).astype(np.float64)
