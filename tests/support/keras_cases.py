"""The tests that `tests/fl_nodes/test_keras_engine.py` runs."""

import runpy
from functools import cache

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.learning.engine import Correction, Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.learning.trial import run_trial
from fedwitness.fl_nodes.learning.validation import validated
from fedwitness.fl_nodes.objectives.classification import Classification
from fedwitness.fl_nodes.objectives.multi_label import MultiLabel
from fedwitness.fl_nodes.objectives.next_token import NextToken
from fedwitness.fl_nodes.objectives.regression import Regression
from fedwitness.scenarios.resolving import resolve
from tests.support.models import blobs, trained
from tests.support.objective_data import counting, labelled
from tests.support.running import ROOT

SETTINGS = Hyperparameters(1, 32, 0.1)


class Net(keras.Model):
    def __init__(self, outputs, ending, dtype=None):
        super().__init__(dtype=dtype)
        self.hidden, self.out = layers.Dense(8, "relu", dtype=dtype), layers.Dense(outputs, dtype=dtype)
        self.ending = ending

    def call(self, inputs):
        return self.ending(self.out(self.hidden(inputs)))


def outcome(ending, classes=3, outputs=None, dtype=None):
    data = blobs(classes)
    return trained(start_engine(lambda: Net(outputs or classes, ending, dtype), data, "cpu", 0)[0], data)


@cache
def plain():
    return outcome(lambda z: z)


@cache
def logistic():
    return outcome(lambda z: ops.concatenate([0 * z, z], 1), 2, 1)


@pytest.mark.parametrize(
    "ending",
    [
        keras.activations.softmax,
        keras.activations.sigmoid,
        lambda z: {"aux": 2 * z, "logits": z},
        lambda z: [ops.tile(z, (1, 2)), ops.exp(z) / ops.sum(ops.exp(z), 1, keepdims=True)],
    ],
)
def test_outputs_train_as_plain_logits(ending):
    outcome(ending).assert_close(plain())


@pytest.mark.parametrize("ending", [lambda z: z, keras.activations.sigmoid, lambda z: ops.sigmoid(z)[:, 0]])
def test_one_output_for_two_classes(ending):
    outcome(ending, 2, 1).assert_close(logistic())
    assert logistic().test.accuracy > 0.9


@pytest.mark.parametrize(
    ("dtype", "ending"), [("mixed_float16", lambda z: z), ("mixed_bfloat16", keras.activations.softmax)]
)
def test_mixed_precision_differs_by_rounding(dtype, ending):
    outcome(ending, dtype=dtype).assert_close(plain(), 0.02)


def test_two_outputs_that_fit_are_explained():
    with pytest.raises(UnfitModel, match="several of its outputs could be the scores"):
        outcome(lambda z: (z, 2 * z))


def test_logits_that_start_like_probabilities_are_logits():
    data, start = blobs(2), {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant(0.5)}
    engine, _ = start_engine(lambda: keras.Sequential([layers.Dense(2, **start)]), data, "cpu", 0)
    kernel, bias = (result := trained(engine, data)).weights.values()
    logits = data.test.x @ kernel + bias
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), data.test.y]
    assert result.test.loss == pytest.approx(losses.mean(), rel=1e-5)


def test_squeeze_fails_the_trial_on_a_batch_of_one():
    data = blobs(3)
    engine, tensors = start_engine(lambda: Net(3, ops.squeeze), data, "cpu", 0)
    with pytest.raises(UnfitModel, match=r"(?s)batch of one sample.*97 samples"):
        run_trial(engine, tensors, data.train, SETTINGS, [97])


def test_frozen_layers_are_pinned_and_moving_statistics_are_not():
    def build():
        backbone = keras.Sequential([layers.Dense(8), layers.BatchNormalization(), layers.BatchNormalization()])
        model = keras.Sequential([keras.Input((4,)), backbone, layers.BatchNormalization(), head := layers.Dense(3)])
        backbone.trainable, backbone.layers[2].trainable, head.kernel.trainable = False, True, False
        return model

    data = blobs(3)
    engine, tensors = start_engine(build, data, "cpu", 0)
    base, without_trial = engine.get_parameters(), trained(start_engine(build, data, "cpu", 0)[0], data)
    tensors = run_trial(engine, tensors, data.train, SETTINGS, [97])
    frozen = ["0.kernel", "1.bias", "2.gamma", "3.beta", "4.moving_mean", "5.moving_variance", "14.kernel"]
    assert [tensor.name for tensor in tensors if tensor.frozen_sha256] == frozen
    assert trained(engine, data) == without_trial
    validated(engine.get_parameters(), base, tensors)


@pytest.mark.parametrize("dtype", [None, "mixed_float16"])
def test_a_correction_and_weight_decay_reach_every_step(dtype):
    class WithSpare(Net):
        def __init__(self):
            super().__init__(3, lambda z: z, dtype)
            self.spare = self.add_weight((2,), "ones", name="spare")

    data, settings = blobs(3), Hyperparameters(1, 97, 0.1, "sgd", 0.9, weight_decay=0.3, steps=3)
    engine, _ = start_engine(WithSpare, data, "cpu", 0)
    base, rng, private = engine.get_parameters(), np.random.default_rng(0), engine.module()
    for proximal in 0.5, 2.0:  # The second reuses the compiled step.
        centre, shift = ({name: rng.normal(size=w.shape) for name, w in base.items()} for _ in range(2))
        engine.set_parameters(base)
        engine.train(data.train, settings, rng, correction=Correction(proximal, centre, shift))

        _, *layer = weights = [torch.tensor(values, requires_grad=True) for values in base.values()]
        optimizer = torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.3)
        for _ in range(3):
            optimizer.zero_grad()
            logits = (torch.tensor(data.train.x) @ layer[0] + layer[1]).relu() @ layer[2] + layer[3]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(data.train.y))
            for name, w in zip(base, weights, strict=True):
                loss = (
                    loss + (proximal / 2 * (w - torch.tensor(centre[name])) ** 2 + w * torch.tensor(shift[name])).sum()
                )
            loss.backward()
            optimizer.step()
        for found, expected in zip(engine.get_parameters().values(), weights, strict=True):
            np.testing.assert_allclose(found, expected.detach(), atol=1e-2 if dtype else 1e-5)
    assert all((mine == first).all() for mine, first in zip(private.get_weights(), base.values(), strict=True))


def test_a_training_repeats_bit_for_bit():
    data = load_data(resolve({"data": {"name": "mnist-sample"}}).data, ignore)
    build = runpy.run_path(str(ROOT / "examples" / "my_keras_model.py"))["build"]
    engine, tensors = start_engine(lambda: build(10), data, "cpu", 0)
    base, settings = engine.get_parameters(), Hyperparameters(1, 32, 0.05, weight_decay=0.001)
    shift = {t.name: np.random.default_rng(0).normal(0, 0.01, t.shape) for t in tensors if not t.buffer}
    results = set()
    for _ in range(100):
        engine.set_parameters(base)
        engine.train(data.train[:100], settings, np.random.default_rng(0), correction=Correction(shift=shift))
        results.add(b"".join(values.tobytes() for values in engine.get_parameters().values()))
    assert len(results) == 1


def language_model():
    return keras.Sequential([layers.Embedding(12, 8, mask_zero=True), layers.Dense(12, "softmax")])


class Doubled(Classification):
    def keras_loss(self, outputs, targets):
        return 2 * super().keras_loss(outputs, targets)


@pytest.mark.parametrize(
    ("objective", "data", "build"),
    [
        (MultiLabel(), labelled(), lambda: Net(3, keras.activations.sigmoid)),
        (NextToken(), counting(), language_model),
        (Doubled(), blobs(3), lambda: Net(3, lambda z: z)),
    ],
)
def test_training_reports_the_figures_that_scoring_does_and_learns(objective, data, build):
    engine, rng = start_engine(build, data, "cpu", 0, objective=objective)[0], np.random.default_rng(0)
    standing = engine.train(data.train, Hyperparameters(1, 32, 0.0, "adam", weight_decay=1e-4), rng)
    before = engine.evaluate(data.train)
    assert (standing.accuracy, standing.loss) == pytest.approx((before.accuracy, before.loss), rel=1e-5)
    engine.train(data.train, Hyperparameters(1, 32, 0.05, "adam", weight_decay=1e-4, steps=40), rng)
    assert engine.evaluate(data.test).accuracy > 0.85


def test_a_loss_for_pytorch_alone_is_refused():
    objective = type("Focal", (Classification,), {"loss": lambda self, outputs, targets: outputs.sum()})()
    with pytest.raises(UnfitModel, match="Keras model, and the objective Focal has no `keras_loss`"):
        start_engine(lambda: Net(3, lambda z: z), blobs(3), "cpu", 0, objective=objective)


def test_regression_with_one_flat_output_is_not_broadcast():
    x = blobs(2).train.x
    data = DataSet(rows := Samples(x, 5000 * x[:, 0] + 200_000), rows, targets="numbers")
    engine, _ = start_engine(lambda: Net(1, lambda z: z[:, 0]), data, "cpu", 0, objective=Regression())
    assert engine.train(data.train, Hyperparameters(20, 97, 0.1), np.random.default_rng(0)).accuracy is None
    assert engine.evaluate(data.test).of("r2") > 0.9


def test_the_trace_is_the_config_without_names_and_seeds():
    data = blobs(3)

    def trace(activation="relu", rate=0.2, join=ops.add, initializer="glorot_uniform", seed=0):
        def build():
            hidden = layers.Dense(8, activation, kernel_initializer=initializer)(x := keras.Input(data.input_shape))
            hidden = layers.Dropout(rate, seed=seed)(join(hidden, layers.Dense(8)(hidden)))
            return keras.Model(x, layers.Dense(3)(hidden))

        return start_engine(build, data, "cpu", seed)[0].trace().sha256

    assert (usual := trace()) == trace(initializer="he_normal", seed=1)
    assert len({None, usual, trace("tanh"), trace(rate=0.3), trace(join=lambda skipped, last: last)}) == 5
    assert trace(lambda z: z * z) is None
    assert start_engine(lambda: Net(3, lambda z: z), data, "cpu", 0)[0].trace().sha256 is None
