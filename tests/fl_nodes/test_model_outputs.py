"""However a PyTorch model gives its scores, it trains and is scored as the same model with plain logits."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedwitness.fl_nodes.learning.engine import Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from tests.support.models import Net, blobs, trained

Pair = namedtuple("Pair", "aux_logits logits")


@dataclass
class Output:
    features: torch.Tensor
    scores: torch.Tensor


def outcome(ending, classes=3, outputs=None, training_ending=None):
    data = blobs(classes)
    engine, _ = start_engine(lambda: Net(outputs or classes, ending, training_ending), data, "cpu", 0)
    return trained(engine, data)


def with_zero(z):
    return torch.cat([torch.zeros_like(z), z], dim=1)


SAME_AS_LOGITS = {
    "softmax": lambda z: z.softmax(1),
    "softmax-layer": nn.Softmax(dim=1),
    "softmax-of-maps": lambda z: nn.functional.softmax(z[:, :, None, None], dim=1).flatten(1),
    "sigmoid-for-each-class": torch.sigmoid,
    "dict": lambda z: {"aux": 2 * z, "logits": z},
    "dict-with-one-that-fits": lambda z: {"prediction": z, "features": z.repeat(1, 2), "label": z.argmax(1)},
    "hugging-face": lambda z: OrderedDict(loss=None, logits=z, hidden_states=(2 * z,)),
    "object": lambda z: SimpleNamespace(logits=z),
    "dataclass": lambda z: Output(z.repeat(1, 2), z),
    "tuple": lambda z: (z.repeat(1, 2), z),
    "namedtuple": lambda z: Pair(2 * z, z),
    "nested-probabilities": lambda z: ({"prediction": z.softmax(1)}, {"features": z.repeat(1, 2)}),
}


@pytest.mark.parametrize("name", SAME_AS_LOGITS)
def test_it_gives_the_very_model_and_scores_of_plain_logits(name):
    assert outcome(SAME_AS_LOGITS[name]) == outcome(lambda z: z)


@pytest.mark.parametrize("training_ending", [lambda z: z, lambda z: Pair(2 * z, z)])
def test_each_mode_may_have_its_own_outputs(training_ending):
    assert outcome(lambda z: z.softmax(1), training_ending=training_ending) == outcome(lambda z: z)


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z.log_softmax(1),
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
        lambda z: (z.softmax(1) + z.softmax(1)) / 2,
    ],
)
def test_log_probabilities_and_a_softmax_by_hand_differ_by_rounding(ending):
    outcome(ending).assert_close(outcome(lambda z: z))


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z,
        lambda z: z[:, 0],
        lambda z: z.squeeze(),
        nn.Sigmoid(),
        lambda z: z.sigmoid().squeeze(1),
        lambda z: 1 / (1 + (-z).exp()),
        lambda z: with_zero(z).softmax(1)[:, 1],
        nn.LogSigmoid(),
        lambda z: {"logits": z},
    ],
)
def test_one_output_for_two_classes_trains_as_logistic_regression(ending):
    single = outcome(ending, classes=2, outputs=1)
    single.assert_close(outcome(with_zero, classes=2, outputs=1))
    assert single.test.accuracy > 0.9


@pytest.mark.parametrize("ending", [torch.sigmoid, lambda z: z.sigmoid().view(-1).double()])
def test_a_sigmoid_that_rounds_to_one_keeps_its_loss_and_its_gradient(ending):
    data = blobs(2)
    engine, _ = start_engine(lambda: Net(1, ending), data, "cpu", 0)
    base = engine.get_parameters()
    engine.set_parameters(base | {"out.weight": 0 * base["out.weight"], "out.bias": np.float32([200])})
    wrong = data.train[data.train.y == 0]
    assert engine.evaluate(wrong).loss == pytest.approx(200)
    engine.train(wrong, Hyperparameters(1, 1000, 1.0), np.random.default_rng(0))
    assert engine.get_parameters()["out.bias"] == pytest.approx(199)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("outputs", "bias", "ending"),
    [
        (2, 0.5, lambda z: z),
        (2, 0.5, torch.relu),
        (2, 0.5, torch.tanh),
        (2, 0.0, lambda z: z),
        (1, 0.5, lambda z: z),
        (1, -0.5, lambda z: z),
        (1, 0.5, torch.tanh),
    ],
)
def test_logits_that_start_like_probabilities_are_logits(outputs, bias, ending, seed):
    def build():
        model = Net(outputs, ending)
        nn.init.zeros_(model.out.weight), nn.init.constant_(model.out.bias, bias)
        return model

    data = blobs(2)
    engine, _ = start_engine(build, data, "cpu", seed)
    weights = trained(engine, data).weights
    (reference := build()).load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    logits = reference(torch.tensor(data.test.x))
    loss = nn.functional.cross_entropy(with_zero(logits) if outputs == 1 else logits, torch.tensor(data.test.y))
    assert engine.evaluate(data.test).loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ending", [lambda z: z, lambda z: z.softmax(1), lambda z: z.softmax(1).float()])
def test_autocast_differs_by_rounding(dtype, ending):
    class Mixed(Net):
        def forward(self, inputs):
            with torch.autocast("cpu", dtype):
                return super().forward(inputs)

    data = blobs(3)
    engine, _ = start_engine(lambda: Mixed(3, ending), data, "cpu", 0)
    trained(engine, data).assert_close(outcome(lambda z: z), 0.02)


@pytest.mark.parametrize(
    ("classes", "outputs", "ending", "message"),
    [
        (3, 3, lambda z: (z, 2 * z), r"could be the scores: '0' \[2, 3\], '1' \[2, 3\]\. Return one, or name it"),
        (2, 2, lambda z: {"a": z, "b": z[:, 0]}, r"could be the scores: 'a' \[2, 2\], 'b' \[2\]"),
        (3, 4, lambda z: {"a": z, "b": z[0]}, r"shape \[2, 3\], and its dict holds 'a' \[2, 4\], 'b' \[4\]"),
        (3, 4, lambda z: {"logits": z, "other": z[:, :3]}, r"shape \[2, 3\], not \[2, 4\]"),
        (3, 1, lambda z: z, r"shape \[2, 3\], not \[2, 1\]"),
        (3, 3, lambda z: z.argmax(1), "is no floating-point tensor"),
        (2, 1, nn.Softmax(1), "Does it end in a softmax"),
        (2, 1, nn.LogSoftmax(1), "Does it end in a softmax"),
    ],
)
def test_outputs_without_clear_scores_are_explained(classes, outputs, ending, message):
    with pytest.raises(UnfitModel, match=message):
        outcome(ending, classes, outputs)
