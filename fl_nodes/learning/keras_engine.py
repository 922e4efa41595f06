"""Trains a Keras classifier with cross-entropy. Needs the extra `keras`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..weights import Weights
from .engine import (
    Correction,
    EngineSetup,
    Hyperparameters,
    Loss,
    Score,
    UnfitModel,
    blaming_the_model,
    describe_tensor,
    in_training,
    judge,
    never_alone,
    score_of,
    spread,
)
from .keras_steps import Stepper, optimizer_kind
from .outputs import Array, OutputFormat, detect_format, require_scores

_EVALUATION_BATCH = 500


class KerasEngine:
    """Images come with their channels last, unless the model's own input says otherwise."""

    def __init__(self, model: Any, setup: EngineSetup) -> None:
        if setup.device != "cpu":
            raise UnfitModel("a Keras model trains on the CPU only")
        self._model = model
        self._setup = setup
        self._data = setup.data
        self._compiled_for: tuple[Any, ...] | None = None
        declared = getattr(model, "input_shape", None) if model.built else None
        self._declared = tuple(declared[1:]) if isinstance(declared, tuple) and None not in declared[1:] else None

    def initialize(self) -> list[Tensor]:
        self._run(self._data.train[np.zeros(2, int)], is_training=False)  # Builds it.
        # Numbered, since Keras's own names depend on what else the process has built.
        self._weights = {f"{n}.{weight.name}": weight for n, weight in enumerate(self._model.weights)}
        weights, trained = self.get_parameters(), set(map(id, self._model.trainable_weights))
        frozen = _ids_of_frozen(self._model) - trained
        tensors = [
            describe_tensor(n, tuple(w.shape), str(w.dtype), id(w) in trained, weights[n] if id(w) in frozen else None)
            for n, w in self._weights.items()
        ]
        self._detect_formats(weights, tensors)
        return tensors

    def get_parameters(self) -> Weights:
        return {name: np.array(weight.numpy()) for name, weight in self._weights.items()}

    def set_parameters(self, weights: Weights) -> None:
        for name, weight in self._weights.items():
            weight.assign(weights[name])
        self._seed_layers(np.random.default_rng(0))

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
        if loss:
            raise UnfitModel("it is a Keras model, and only a PyTorch model takes an attack's own loss")
        if not settings.step_count(len(samples)):
            return Score()
        augment = self._setup.augmenter(settings)
        self._reset_optimizer(settings, correction)
        self._seed_layers(rng)
        inputs, first_scored, totals = self._data.inputs(samples), settings.first_scored_step(len(samples)), np.zeros(3)
        for number, batch in enumerate(settings.batches(len(samples), rng)):
            self._trainer.reset_metrics()
            with blaming_the_model(in_training(len(batch))):
                x = self._arranged(augment(inputs[batch], rng))
                logs = self._trainer.train_on_batch(x, samples.y[batch], return_dict=True)
            if number >= first_scored:
                totals += len(batch) * np.array([logs["accuracy"], logs["loss"], 1], np.float64)
        accuracy, mean_loss = (totals[:2] / totals[2]).tolist()
        return Score(min(accuracy, 1.0), mean_loss)

    def module(self) -> Any:
        with blaming_the_model("to be copied"):
            private = self._setup.build()
            private(self._inputs(self._data.train[np.zeros(2, int)]), training=False)  # Builds it.
            private.set_weights(self._model.get_weights())
        return private

    def gradients(self, samples: Samples, loss: Loss | None = None) -> Weights:
        raise UnfitModel("it is a Keras model, and only a PyTorch model gives its gradients")

    def evaluate(self, samples: Samples, threads: int = 1, *, all_metrics: bool = False) -> Score:
        judged = []
        for batch in (samples[n : n + _EVALUATION_BATCH] for n in range(0, len(samples), _EVALUATION_BATCH)):
            with blaming_the_model("in evaluation"):
                logits = np.asarray(self._scorer.predict_on_batch(inputs := never_alone(self._inputs(batch))))
                require_scores(logits.shape, len(inputs), self._data.classes)
            judged.append(judge(logits[: len(batch)], batch.y))
        return score_of(judged)

    def _detect_formats(self, weights: Weights, tensors: list[Tensor]) -> None:
        """For each mode, since a model may add a softmax only in evaluation, or further outputs only in training."""

        def detect(size: int, is_training: bool) -> tuple[OutputFormat, "_Probe"]:
            def forward(weights: Weights) -> Any:
                self.set_parameters(weights)
                return self._run(spread(self._data.train, size), is_training)

            probe = _Probe(size, forward)
            return detect_format(probe, weights, tensors, self._data.classes), probe

        self._scorer = _Logits(self._model, detect(2, is_training=False)[0])
        form, probe = detect(self._setup.probe_size, is_training=True)
        # Where Keras's own loss can read the outputs, the model trains itself, with its own `train_step` if it has one.
        is_direct = not (form.path or form.is_single) and (
            form.activation is None or (form.activation == "softmax" and not _is_half(probe.forward(weights)))
        )
        self._trainer = self._model if is_direct else _Logits(self._model, form)
        self._trains_on_probabilities = is_direct and form.activation == "softmax"
        self.set_parameters(weights)

    def _run(self, samples: Samples, is_training: bool) -> Any:
        when = in_training(len(samples)) if is_training else f"on inputs of shape {self._data.input_shape}"
        with blaming_the_model(when):
            return self._model(self._inputs(samples), training=is_training)

    def _reset_optimizer(self, settings: Hyperparameters, correction: Correction | None) -> None:
        """Make the optimizer as new. Compiles only for another kind of optimizer, since tracing is slow."""
        trainer = self._trainer
        if self._compiled_for != (kind := optimizer_kind(settings, correction)):
            names = {id(weight): name for name, weight in self._weights.items()}
            trained = {names[id(weight)]: weight for weight in trainer.trainable_weights}
            self._stepper = Stepper(trained, settings, correction, trainer.dtype_policy.name == "mixed_float16")
            trainer.compile(
                self._stepper.optimizer,
                keras.losses.SparseCategoricalCrossentropy(from_logits=not self._trains_on_probabilities),
                metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
                jit_compile=False,
            )
            self._compiled_for = kind
        self._stepper.reset(settings, correction)

    def _seed_layers(self, rng: np.random.Generator) -> None:
        for variable in self._model.variables:
            if variable.name == "seed_generator_state":
                variable.assign(np.array([rng.integers(2**31), 0], variable.dtype))

    def _inputs(self, samples: Samples) -> NDArray[Any]:
        return self._arranged(self._data.inputs(samples))

    def _arranged(self, inputs: NDArray[Any]) -> NDArray[Any]:
        declared = self._declared
        if inputs.ndim == 4 and declared != inputs.shape[1:]:
            inputs = np.ascontiguousarray(inputs.transpose(0, 2, 3, 1))
        if declared and len(declared) < inputs.ndim - 1 and math.prod(declared) == math.prod(inputs.shape[1:]):
            inputs = inputs.reshape(-1, *declared)
        return inputs


class _Logits(keras.Model):  # type: ignore[misc]
    """A model whose outputs are turned into one logit for each class."""

    def __init__(self, model: Any, form: OutputFormat) -> None:
        super().__init__(name="logits", dtype=model.dtype_policy, autocast=False)
        self._inner, self._form = model, form
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Any:
        scores = self._form.select(self._inner(inputs, training=training))
        recovered = _logits_behind(scores) if self._form.is_recoverable else None
        scores = scores if recovered is None else recovered
        scores = keras.ops.cast(scores, "float32") if _is_half(scores) else scores
        return self._form.to_logits(keras.ops, scores, is_recovered=recovered is not None)


@dataclass
class _Probe:
    size: int
    forward: Callable[[Weights], Any]

    def recover(self, weights: Weights, select: Callable[[Any], Any]) -> tuple[Any, Any]:
        scores = select(self.forward(weights))
        return scores, _logits_behind(scores)

    def as_array(self, value: Any) -> Array | None:
        is_float = keras.ops.is_tensor(value) and keras.backend.is_float_dtype(value.dtype)
        return np.asarray(keras.ops.convert_to_numpy(value), np.float64) if is_float else None


def _logits_behind(scores: Any) -> Any:
    """On TensorFlow, Keras's softmax and sigmoid leave their input on their result, for its own losses."""
    return getattr(scores, "_keras_logits", None)


def _is_half(scores: Any) -> bool:
    return keras.backend.standardize_dtype(scores.dtype) in ("float16", "bfloat16")


def _ids_of_frozen(model: Any) -> set[int]:
    """All weights of a frozen layer, and those that were made trainable and then switched off, as LoRA does."""
    layers = model._flatten_layers()  # `layers` would miss those inside a layer that is no model.
    held = (layer._trainable_variables if layer.trainable else layer.weights for layer in layers)
    return {id(weight) for weights in held for weight in weights if not weight.trainable}
