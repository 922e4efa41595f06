"""Trains a Keras classifier with cross-entropy. Needs the extra `keras`."""

import math
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..data.samples import DataSet, Samples
from ..weights import Weights
from .engine import Hyperparameters, Score, UnfitModel, describe_tensor, judge, require_scores, score_of

_EVALUATION_BATCH = 500


class KerasEngine:
    """Images come with their channels last, unless the model's own input says otherwise."""

    def __init__(self, model: Any, data: DataSet, device: str = "cpu") -> None:
        if device != "cpu":
            raise UnfitModel("a Keras model trains on the CPU only")
        self._model = model
        self._data = data
        self._compiled_for: tuple[str, float] | None = None
        declared = getattr(model, "input_shape", None) if model.built else None
        self._declared = tuple(declared[1:]) if isinstance(declared, tuple) and None not in declared[1:] else None

    def initialize(self) -> list[Tensor]:
        try:
            inputs = self._inputs(self._data.train[np.zeros(2, int)])
            outputs = np.asarray(keras.ops.convert_to_numpy(self._model(inputs, training=False)))
        except Exception as error:
            raise UnfitModel(f"it fails on inputs of shape {self._data.input_shape}: {error!s:.300}") from error
        require_scores(outputs.shape, self._data.classes)
        self._gives_probabilities = bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-4))
        # Numbered, since Keras's own names depend on what else the process has built.
        self._weights = {f"{n}.{weight.name}": weight for n, weight in enumerate(self._model.weights)}
        trained = set(map(id, self._model.trainable_weights))
        return [describe_tensor(n, tuple(w.shape), str(w.dtype), id(w) in trained) for n, w in self._weights.items()]

    def get_parameters(self) -> Weights:
        return {name: np.array(weight.numpy()) for name, weight in self._weights.items()}

    def set_parameters(self, weights: Weights) -> None:
        for name, weight in self._weights.items():
            weight.assign(weights[name])
        self._seed_layers(np.random.default_rng(0))

    def train(self, samples: Samples, settings: Hyperparameters, rng: np.random.Generator) -> Score:
        if not len(samples) or settings.epochs < 1:
            return Score()
        self._reset_optimizer(settings)
        self._seed_layers(rng)
        inputs, size = self._inputs(samples), int(settings.batch_size)
        for _ in range(settings.epochs):
            order, totals = rng.permutation(len(samples)), np.zeros(2)
            for batch in np.split(order, range(size, len(order), size)):
                self._model.reset_metrics()
                logs = self._model.train_on_batch(inputs[batch], samples.y[batch], return_dict=True)
                totals += len(batch) * np.array([logs["accuracy"], logs["loss"]], np.float64)
        accuracy, loss = (totals / len(samples)).tolist()
        return Score(min(accuracy, 1.0), loss)

    def evaluate(self, samples: Samples, threads: int = 1) -> Score:
        judged = []
        for batch in (samples[n : n + _EVALUATION_BATCH] for n in range(0, len(samples), _EVALUATION_BATCH)):
            outputs = np.asarray(self._model.predict_on_batch(self._inputs(batch)), np.float64)
            judged.append(judge(np.log(np.maximum(outputs, 1e-45)) if self._gives_probabilities else outputs, batch.y))
        return score_of(judged)

    def _reset_optimizer(self, settings: Hyperparameters) -> None:
        """Compiled once, as tracing is slow. Zeroing its variables makes it as new."""
        if self._compiled_for != (kind := (settings.optimizer, settings.momentum)):
            is_adam = settings.optimizer == "adam"
            self._model.compile(
                keras.optimizers.Adam() if is_adam else keras.optimizers.SGD(momentum=float(settings.momentum)),
                keras.losses.SparseCategoricalCrossentropy(from_logits=not self._gives_probabilities),
                metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
                jit_compile=False,
            )
            self._compiled_for = kind
        for variable in self._model.optimizer.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
        self._model.optimizer.learning_rate.assign(settings.learning_rate)

    def _seed_layers(self, rng: np.random.Generator) -> None:
        for variable in self._model.variables:
            if variable.name == "seed_generator_state":
                variable.assign(np.array([rng.integers(2**31), 0], variable.dtype))

    def _inputs(self, samples: Samples) -> NDArray[Any]:
        inputs, declared = self._data.inputs(samples), self._declared
        if inputs.ndim == 4 and declared != inputs.shape[1:]:
            inputs = np.ascontiguousarray(inputs.transpose(0, 2, 3, 1))
        if declared and len(declared) < inputs.ndim - 1 and math.prod(declared) == math.prod(inputs.shape[1:]):
            inputs = inputs.reshape(-1, *declared)
        return inputs
