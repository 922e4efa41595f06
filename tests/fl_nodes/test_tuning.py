"""The engine's faster ways to run a model: when it takes them, and that they change no result."""

import itertools
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning import torch_tuning
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.learning.layers import LastState
from fedwitness.fl_nodes.learning.max_pooling import FastMaxPooling

_RNG = np.random.default_rng(0)
SAMPLES = Samples(_RNG.normal(size=(1100, 1, 8, 8)).astype(np.float32), _RNG.integers(4, size=1100))
DATA = DataSet(SAMPLES, SAMPLES, 4)


class Own(nn.Module):
    """Runs `function(layers, inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, inputs):
        return self.function(self.layers, inputs)


def dense(*middle, units=16):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, units), *middle, nn.Linear(units, 4))


def engine_for(build):
    return start_engine(build, DATA, "cpu", 0, 8)[0]


def zero_ended(model):
    nn.init.zeros_(model[-1].weight)
    return model


def silent_branch():
    """Its batch's statistics have no effect until it is trained."""
    branch = zero_ended(dense(nn.BatchNorm1d(16, track_running_stats=False)))
    return Own(lambda layers, x: layers[0](x) + layers[1](x), dense(), branch)


def frozen_lstm():
    return nn.Sequential(nn.Flatten(1, 2), LastState(8, 16, batch_first=True).requires_grad_(False), nn.Linear(16, 4))


def limited(layers, inputs):
    return layers[0](inputs) + torch.zeros(100, 4)[: len(inputs)]


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (dense, 512),
        (lambda: Own(lambda layers, x: layers[0](x).tanh(), dense(nn.BatchNorm1d(16), nn.Dropout())), 512),
        (lambda: dense(units=5000), 128),
        (lambda: nn.Sequential(nn.Conv2d(1, 256, 1), nn.Flatten(), nn.Linear(256 * 64, 4)), 64),
        (lambda: dense(nn.BatchNorm1d(16, track_running_stats=False)), 64),
        (lambda: zero_ended(dense(nn.BatchNorm1d(16, track_running_stats=False))), 64),
        (lambda: Own(lambda layers, x: layers[0](functional.dropout(x, 1e-6)), dense()), 64),
        (silent_branch, 64),
        (lambda: Own(limited, dense()), 64),
    ],
)
def test_only_a_model_with_small_activations_that_ignores_its_batch_is_scored_in_large_ones(build, size):
    engine, sizes = engine_for(build), []
    engine.state.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    engine.evaluate(SAMPLES[:600])
    assert max(sizes) == size


@pytest.mark.parametrize(
    ("build", "is_shared"),
    [
        (dense, True),
        (lambda: Own(lambda layers, x: layers[0](x), dense()), False),
        (lambda: nn.Sequential(nn.FractionalMaxPool2d(2, 4), nn.Flatten(), nn.Linear(16, 4)), False),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 16).requires_grad_(False), nn.Linear(16, 4)), True),
        (lambda: nn.Sequential(nn.Flatten(1, 2), LastState(8, 16, batch_first=True), nn.Linear(16, 4)), True),
        (frozen_lstm, False),
    ],
)
def test_only_a_model_that_is_known_to_allow_it_is_scored_on_other_threads(build, is_shared):
    engine, threads = engine_for(build), set()
    engine.state.module.register_forward_pre_hook(lambda *_: threads.add(threading.current_thread()))
    score = engine.evaluate(SAMPLES, threads=2)
    assert (threading.current_thread() not in threads) == is_shared
    assert score == engine.evaluate(SAMPLES)


@pytest.mark.parametrize("window", [(2,), ((2, 2), 2), (3, 2, 1), (2, 1), (2, 2, 0, 2), (2, 2, 0, 1, True), (7,)])
def test_fast_pooling_gives_the_values_gradients_and_layout_of_pytorchs(window):
    generator, was_needed = torch.Generator().manual_seed(0), False
    shapes, layouts = [(3, 9, 7, 8), (1, 16, 7, 7), (2, 1, 8, 8)], [torch.contiguous_format, torch.channels_last]
    for shape, layout, has_gradient in itertools.product(shapes, layouts, (False, True)):
        inputs = torch.randint(3, shape, generator=generator).float().contiguous(memory_format=layout)  # Many ties.
        inputs[0, 0, :2, 1], inputs[0, -1, 4:, 4:] = torch.nan, -torch.inf
        usual = functional.max_pool2d(inputs.requires_grad_(has_gradient), *window)
        with FastMaxPooling() as pooling:
            pairs = [(functional.max_pool2d(inputs, *window), usual)]
        was_needed |= pooling.was_needed
        if has_gradient:
            slope = torch.randn(usual.shape, generator=generator)
            pairs.append(tuple(torch.autograd.grad(pooled, inputs, slope)[0] for pooled in pairs[0]))
        for fast, expected in pairs:
            torch.testing.assert_close(fast, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert was_needed


def pooled(layers, inputs):
    return functional.max_pool2d(layers[0](inputs).relu(), 2)


def attending(layers, inputs):
    return layers[1](layers[2](pooled(layers, inputs).flatten(2)).flatten(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda layers, x: layers[1](pooled(layers, x).view(len(x), -1)),
        lambda layers, x: layers[1](checkpoint(pooled, layers, x, use_reentrant=False).flatten(1)),
        attending,
    ],
)
def test_a_model_that_pools_trains_and_scores_to_the_same_bits(function, monkeypatch):
    def build():
        front = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8))
        return Own(function, front, nn.Linear(128, 4), nn.TransformerEncoderLayer(16, 2, 8, batch_first=True))

    def results():
        engine = engine_for(build)
        score = engine.train(SAMPLES[:20], Hyperparameters(1, 8, 0.1), np.random.default_rng(0))
        return score, engine.evaluate(SAMPLES[:20]), [values.tobytes() for values in engine.get_parameters().values()]

    fast = results()
    monkeypatch.setattr(torch_tuning, "_pools_alike", lambda *_: False)
    assert fast == results()


def test_a_few_steps_on_much_data_are_the_first_steps_of_an_epoch():
    def batches(settings):
        engine, seen = engine_for(dense), []
        engine.state.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        engine.train(SAMPLES[:64], settings, np.random.default_rng(0))
        return torch.stack(seen)

    assert torch.equal(batches(Hyperparameters(1, 8, 0.1, steps=2)), batches(Hyperparameters(1, 8, 0.1))[:2])
