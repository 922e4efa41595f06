"""Trains and scores a Keras model. Needs the extra `keras`."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..objectives.base import defined_at
from ..weights import Weights
from .engine import (
    Correction,
    EngineSetup,
    Hyperparameters,
    Loss,
    Score,
    Trace,
    UnfitModel,
    blaming_the_model,
    describe_tensor,
    in_training,
    never_alone,
    spread,
)
from .keras_steps import Stepper, optimizer_kind
from .keras_structure import trace_of
from .outputs import Array, OutputFormat, detect_format, require_scores
from .scoring import Scorer

_EVALUATION_BATCH = 500


class KerasEngine:
    """The `Engine` for a Keras model. Images come with their channels last, unless its own input says otherwise."""

    def __init__(self, model: Any, setup: EngineSetup) -> None:
        if setup.device != "cpu":
            raise UnfitModel("a Keras model trains on the CPU only")
        if keras.backend.backend() == "tensorflow":
            # It would merge a + b + c into one operation, whose order of summing varies from call to call.
            sys.modules["tensorflow"].config.optimizer.set_experimental_options({"arithmetic_optimization": False})
        self._model = model
        self._setup = setup
        self._data = setup.data
        self._objective = setup.objective
        self._scorer = Scorer(setup.objective, setup.data, "keras_loss", self._loss_of)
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
        self._scorer.check_before_training(self.predict)
        return tensors

    def trace(self) -> Trace:
        return trace_of(self._model)

    def get_parameters(self) -> Weights:
        return {name: np.array(weight.numpy()) for name, weight in self._weights.items()}

    def view_parameters(self) -> Weights:
        return self.get_parameters()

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
        targets = self._objective.encode(samples.y, self._data)
        for number, batch in enumerate(settings.batches(len(samples), rng)):
            self._trainer.reset_metrics()
            with blaming_the_model(in_training(len(batch))):
                x = self._arranged(augment(inputs[batch], rng))
                logs = self._trainer.train_on_batch(x, targets[batch], return_dict=True)
            if number >= first_scored:
                figures = [logs.get("accuracy", 0), logs["loss"], 1]
                totals += self._objective.count(targets[batch]) * np.array(figures, np.float64)
        accuracy, mean_loss = (totals[:2] / totals[2]).tolist()
        return Score(min(accuracy, 1.0) if "accuracy" in logs else None, mean_loss)

    def arithmetic(self) -> dict[str, str]:
        backend = keras.backend.backend()
        return {
            "keras": f"{keras.__version__} on {backend} {sys.modules[backend].__version__}",
            "output format": repr(self._formats),
            **{name: os.environ.get(name, "") for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")},
        }

    def module(self) -> Any:
        with blaming_the_model("to be copied"):
            private = self._setup.build()
            private(self._inputs(self._data.train[np.zeros(2, int)]), training=False)  # Builds it.
            private.set_weights(self._model.get_weights())
        return private

    def gradients(self, samples: Samples, loss: Loss | None = None) -> Weights:
        raise UnfitModel("it is a Keras model, and only a PyTorch model gives its gradients")

    def evaluate(self, samples: Samples, threads: int = 1, *, all_metrics: bool = False) -> Score:
        return self._scorer.score(samples, self.predict, all_metrics)

    def logits(self, inputs: Any) -> Any:
        """Run the model in evaluation mode on a tensor of scaled inputs."""
        return self._predictor(self._arranged(inputs, keras.ops))

    def predict(self, samples: Samples) -> Iterator[NDArray[Any]]:
        """Yield the logits of each batch."""
        size = self._scorer.batch_size(_EVALUATION_BATCH)
        for batch in (samples[start : start + size] for start in range(0, len(samples), size)):
            with blaming_the_model("in evaluation"):
                logits = np.asarray(self._predictor.predict_on_batch(inputs := never_alone(self._inputs(batch))))
                require_scores(logits.shape, len(inputs), self._scorer.spec)
            yield logits[: len(batch)]

    def _loss_of(self, outputs: NDArray[Any], targets: NDArray[Any]) -> float:
        value = self._objective.keras_loss(*map(keras.ops.convert_to_tensor, (outputs.astype(np.float32), targets)))
        if not keras.ops.is_tensor(value) or math.prod(value.shape) != 1:
            raise ValueError("`keras_loss` must return a tensor of one number, the batch's mean")
        return float(keras.ops.convert_to_numpy(value).item())

    def _detect_formats(self, weights: Weights, tensors: list[Tensor]) -> None:
        """Find the outputs' format in each mode: a model may add a softmax or further outputs in only one."""

        def detect(size: int, is_training: bool) -> tuple[OutputFormat, "_Probe"]:
            def forward(weights: Weights) -> Any:
                self.set_parameters(weights)
                return self._run(spread(self._data.train, size), is_training)

            probe = _Probe(size, forward)
            return detect_format(probe, weights, tensors, self._scorer.spec), probe

        self._predictor = _Logits(self._model, scored := detect(2, is_training=False)[0])
        form, probe = detect(self._setup.probe_size, is_training=True)
        self._formats = form, scored
        # Where its one output is logits or a softmax, the model trains itself, with its own `train_step` if it has one.
        is_direct = not (form.path or form.is_single or form.is_flat) and (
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
            objective, is_softmax = self._objective, self._trains_on_probabilities
            has_accuracy = defined_at(objective, "keras_accuracy") > 0
            trainer.compile(
                self._stepper.optimizer,
                _Loss(objective.keras_loss, is_softmax),
                metrics=[_Accuracy(objective.keras_accuracy, is_softmax)] if has_accuracy else None,
                jit_compile=False,
            )
            self._compiled_for = kind
        self._stepper.reset(settings, correction)

    def _seed_layers(self, rng: np.random.Generator) -> None:
        for variable in self._model.variables:
            if variable.name == "seed_generator_state":
                variable.assign(np.array([rng.integers(2**31), 0], variable.dtype))

    def _inputs(self, samples: Samples) -> NDArray[Any]:
        arranged: NDArray[Any] = self._arranged(self._data.inputs(samples))
        return arranged

    def _arranged(self, inputs: Any, ops: Any = np) -> Any:
        declared, shape = self._declared, tuple(inputs.shape[1:])
        if len(shape) == 3 and declared != shape:
            inputs = ops.transpose(inputs, (0, 2, 3, 1))
        if declared and len(declared) < len(shape) and math.prod(declared) == math.prod(shape):
            inputs = ops.reshape(inputs, (-1, *declared))
        return np.ascontiguousarray(inputs) if ops is np else inputs


class _Logits(keras.Model):  # type: ignore[misc]
    """Wraps a model, and turns its outputs into the logits that the objective takes."""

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


class _Loss(keras.losses.Loss):  # type: ignore[misc]
    """The objective's loss, without the casting, masking and reducing that Keras would add."""

    def __init__(self, function: Callable[[Any, Any], Any], is_softmax: bool) -> None:
        super().__init__(name="objective")
        self._function, self._is_softmax = function, is_softmax

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self._function(_as_logits(y_pred, self._is_softmax), keras.ops.convert_to_tensor(y_true))


class _Accuracy(keras.metrics.Mean):  # type: ignore[misc]
    """The objective's accuracy on a training batch."""

    def __init__(self, function: Callable[[Any, Any], Any], is_softmax: bool) -> None:
        super().__init__(name="accuracy")
        self._function, self._is_softmax = function, is_softmax

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        super().update_state(self._function(_as_logits(y_pred, self._is_softmax), keras.ops.convert_to_tensor(y_true)))


@dataclass
class _Probe:
    size: int
    forward: Callable[[Weights], Any]

    def recover(self, weights: Weights, select: Callable[[Any], Any]) -> tuple[Any, Any]:
        scores = select(self.forward(weights))
        return scores, _logits_behind(scores)

    def shape_of(self, value: Any) -> tuple[int, ...] | None:
        return tuple(value.shape) if keras.ops.is_tensor(value) and keras.backend.is_float_dtype(value.dtype) else None

    def rows(self, tensor: Any, width: int, most: int) -> Array:
        return np.asarray(keras.ops.convert_to_numpy(keras.ops.reshape(tensor, (-1, width))[:most]), np.float64)


def _as_logits(scores: Any, is_softmax: bool) -> Any:
    """Give the trainer's outputs as float32 logits. Probabilities are clipped as by Keras's own losses."""
    if is_softmax and (recovered := _logits_behind(scores)) is not None:
        scores, is_softmax = recovered, False
    scores, least = keras.ops.cast(scores, "float32"), keras.config.epsilon()
    return keras.ops.log(keras.ops.clip(scores, least, 1 - least)) if is_softmax else scores


def _logits_behind(scores: Any) -> Any:
    """Return the input of the softmax or sigmoid that gave the scores. Keras notes it, on TensorFlow only."""
    return getattr(scores, "_keras_logits", None)


def _is_half(scores: Any) -> bool:
    return keras.backend.standardize_dtype(scores.dtype) in ("float16", "bfloat16")


def _ids_of_frozen(model: Any) -> set[int]:
    """Find all weights of frozen layers, and trainable ones that were switched off, as LoRA does."""
    layers = model._flatten_layers()  # `layers` would miss those inside a layer that is no model.
    held = (layer._trainable_variables if layer.trainable else layer.weights for layer in layers)
    return {id(weight) for weights in held for weight in weights if not weight.trainable}
