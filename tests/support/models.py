"""Small data and models for the tests of the engines."""

from dataclasses import dataclass

import numpy as np
import pytest
from torch import nn

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters, Score


def blobs(classes):
    """Rows of 4 features. At a batch size of 32, the 97 training rows end in a batch of one."""
    y = np.arange(97 + 65) % classes
    x = (np.random.default_rng(0).normal(size=(len(y), 4)) + 3 * np.eye(4)[y]).astype(np.float32)
    return DataSet(Samples(x[:97], y[:97]), Samples(x[97:], y[97:]), classes)


class Net(nn.Module):
    def __init__(self, outputs, ending=lambda z: z, training_ending=None):
        super().__init__()
        self.hidden, self.out = nn.Linear(4, 8), nn.Linear(8, outputs)
        self.endings = {False: ending, True: training_ending or ending}

    def forward(self, inputs):
        return self.endings[self.training](self.out(self.hidden(inputs).relu()))


@dataclass
class Outcome:
    weights: dict
    training: Score
    test: Score

    def __eq__(self, other):
        self.assert_close(other, 0)
        return True

    def assert_close(self, other, tolerance=1e-5):
        for mine, theirs in zip(self.weights.values(), other.weights.values(), strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance)
        for mine, theirs in (self.training, other.training), (self.test, other.test):
            assert (mine.accuracy, mine.loss) == pytest.approx((theirs.accuracy, theirs.loss), rel=0, abs=tolerance)


def trained(engine, data, rounds=2):
    for n in range(rounds):
        engine.set_parameters(engine.get_parameters())
        score = engine.train(data.train, Hyperparameters(2, 32, 0.1), np.random.default_rng(n))
    return Outcome(engine.get_parameters(), score, engine.evaluate(data.test))
