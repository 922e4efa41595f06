"""DP-SGD in the engine, against plain Opacus and against sums written out by hand."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.functional import cross_entropy

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning import models
from fedwitness.fl_nodes.learning.engine import Correction, GradientNoise, Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.learning.secret_random import SecretRandom
from fedwitness.fl_nodes.objectives.classification import Classification
from fedwitness.fl_nodes.objectives.multi_label import MultiLabel
from fedwitness.fl_nodes.objectives.next_token import NextToken
from fedwitness.fl_nodes.objectives.regression import Regression

RNG, KEY = np.random.default_rng(0), bytes(32)
X, TOKENS = RNG.normal(size=(24, 6)).astype(np.float32), RNG.integers(5, size=(24, 6))
ONE_FULL_BATCH = Hyperparameters(1, 24, 1.0)


def data_of(x, y, classes=3, **more):
    return DataSet(Samples(x, y), Samples(x, y), classes, **more)


ROWS = data_of(X, np.arange(24) % 3)
IMAGES = data_of(RNG.normal(size=(24, 1, 8, 8)).astype(np.float32), ROWS.train.y)
TEXTS = data_of(TOKENS, ROWS.train.y, vocabulary=list("abcde"))


class Net(nn.Module):
    """Two layers, joined by `middle(self, hidden)`."""

    def __init__(self, middle=lambda self, hidden: hidden.tanh(), **more):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(6, 6), nn.Linear(6, 3), middle
        self.more = nn.ModuleDict(more)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


class FrozenBackbone(Net):
    def __init__(self):
        super().__init__(lambda self, hidden: self.more.norm(hidden), norm=nn.BatchNorm1d(6).requires_grad_(False))
        self.first.requires_grad_(False)

    def train(self, mode=True):
        super().train(mode).more.norm.eval()
        return self


class Weighted(Classification):
    def loss(self, outputs, targets):
        return cross_entropy(outputs, targets, torch.tensor([1.0, 5.0, 9.0]))


class WeightedByRecord(Classification):
    def loss(self, outputs, targets):
        return cross_entropy(outputs, targets, torch.tensor([1.0, 5.0, 9.0]), reduction="none").mean()


def started(build=Net, data=ROWS, objective=None):
    engine = start_engine(build, data, "cpu", 0, 32, objective=objective)[0]
    engine.require_private()
    return engine


def flat(engine):
    return np.concatenate([value.detach().float().flatten() for value in engine.state.trained_parameters().values()])


def update(engine, samples, settings=ONE_FULL_BATCH, max_norm=0.3, noise=0.0, key=KEY, **options):
    weights, before = engine.get_parameters(), flat(engine)
    engine.train_privately(samples, settings, GradientNoise(max_norm, noise, SecretRandom(key)), **options)
    after = flat(engine)
    engine.set_parameters(weights)
    return after - before


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(("optimizer", "momentum"), [("sgd", 0), ("sgd", 0.9), ("adam", 0)])
def test_training_equals_plain_opacus_on_the_same_batches_and_noise(optimizer, momentum, monkeypatch):
    from opacus import GradSampleModule
    from opacus.optimizers import optimizer as opacus

    engine = started(lambda: models.cnn((1, 8, 8), 3), IMAGES)
    model = engine.module().train().to(memory_format=torch.contiguous_format)  # Opacus knows no other.
    before, random = flat(engine), SecretRandom(KEY)
    settings = Hyperparameters(2, 7, 0.01, optimizer, momentum, weight_decay=0.1)
    found = update(engine, IMAGES.train, settings, max_norm=1.2, noise=0.05)

    def same_noise(std, reference, **_):
        return torch.tensor(std * stats.norm.ppf(random.uniform(reference.numel()))).float().view(reference.shape)

    monkeypatch.setattr(opacus, "_generate_noise", same_noise)
    kind, more = (torch.optim.Adam, {}) if optimizer == "adam" else (torch.optim.SGD, {"momentum": momentum})
    plain = kind(model.parameters(), 0.01, weight_decay=0.1, **more)
    private = opacus.DPOptimizer(plain, noise_multiplier=0.05, max_grad_norm=1.2, expected_batch_size=6)
    wrapped = GradSampleModule(model)
    random.generator(), random.generator()  # For the augmentations and for dropout.
    for _ in range(8):
        batch = IMAGES.train[np.flatnonzero(random.uniform(24) < 1 / 4)]
        private.zero_grad()
        cross_entropy(wrapped(torch.tensor(batch.x)), torch.tensor(batch.y)).backward()
        private.step()
    expected = torch.cat([value.detach().flatten() for value in model.parameters()]).numpy() - before
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("is_fast", "build", "data", "objective"),
    [
        (True, Net, ROWS, None),
        (True, Net, ROWS, WeightedByRecord()),
        (True, Net, data_of(X, X[:, :3] + 1, targets="numbers"), Regression()),
        (True, Net, data_of(X, (X[:, :3] > 0).astype(np.float32), targets="labels"), MultiLabel()),
        (True, lambda: models.cnn((1, 8, 8), 3), IMAGES, None),
        (True, FrozenBackbone, ROWS, None),
        (True, lambda: Net(spare=nn.Linear(2, 2)), ROWS, None),
        (True, lambda: nn.Sequential(Net(), nn.Softmax(1)), ROWS, None),
        (True, lambda: Net(lambda self, h: self.more.norm(h), norm=nn.GroupNorm(2, 6)), ROWS, None),
        (True, lambda: Net(lambda self, h: self.first(h.tanh())), ROWS, None),
        (True, lambda: Net(lambda s, h: s.more.each(h.view(-1, 2, 3)).flatten(1), each=nn.Linear(3, 3)), ROWS, None),
        (True, lambda: nn.Sequential(nn.Embedding(5, 1, padding_idx=0), nn.Flatten(), Net()), TEXTS, None),
        (True, lambda: Net(lambda s, h: s.more.slope(h), slope=nn.PReLU()), ROWS, None),
        (False, lambda: Net(lambda s, h: s.more.each(h.view(-1, 3)).view(-1, 6), each=nn.Linear(3, 3)), ROWS, None),
        (False, lambda: Net(lambda self, h: h.relu_()), ROWS, None),
        # Opacus raises no error for this one, and misses the weight's second use.
        (False, lambda: Net(lambda self, h: h.tanh() @ self.first.weight), ROWS, None),
        (False, lambda: models.lstm("abcde", 3), TEXTS, None),
        (
            False,
            lambda: models.lstm_lm("abcde", 5),
            data_of(TOKENS, np.roll(TOKENS, -1, 1), 5, vocabulary=list("abcde"), targets="tokens"),
            NextToken(),
        ),
    ],
)
def test_a_step_is_the_mean_of_each_records_clipped_gradient(is_fast, build, data, objective):
    engine = started(build, data, objective)
    alone = (engine.gradients(data.train[n : n + 1]).values() for n in range(24))
    gradients = np.array([np.concatenate([values.ravel() for values in record]) for record in alone])
    lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    bound = float(np.median(lengths))
    expected = -(gradients * np.minimum(1, bound / lengths)).mean(axis=0)
    assert update(engine, data.train, max_norm=bound) == pytest.approx(expected, abs=1e-6)
    assert bool(engine._dp_sgd._records_at_once) == is_fast


def test_a_record_whose_gradient_is_not_finite_counts_as_absent():
    engine, x = started(), X.copy()
    x[0] = np.inf
    without = update(engine, ROWS.train[1:]) * 23 / 24
    assert update(engine, Samples(x, ROWS.train.y)) == pytest.approx(without, abs=1e-6)


def test_a_batch_that_is_run_in_parts_gives_the_same_step():
    engine = started()
    whole = update(engine, ROWS.train)
    engine._dp_sgd._records_at_once = 5
    assert update(engine, ROWS.train) == pytest.approx(whole, abs=1e-6)


class TwoPlaces(nn.Module):
    """Runs `each`, a linear layer or a convolution, on both halves of a record."""

    def __init__(self, kind):
        super().__init__()
        self.first, self.last = nn.Linear(3, 8), nn.Linear(16, 3)
        self.each = nn.Linear(8, 8) if kind == "linear" else nn.Conv1d(8, 8, 1)

    def forward(self, x):
        hidden = self.first(x.view(-1, 2, 3))
        return self.last((self.each(hidden) if type(self.each) is nn.Linear else self.each(hidden.mT).mT).flatten(1))


@pytest.mark.parametrize("kind", ["linear", "convolution"])
@pytest.mark.parametrize("offset", [1e6, 1e9, 1e10])
def test_a_record_stays_within_the_bound_under_weights_that_make_its_gradient_cancel(kind, offset):
    engine = started(lambda: TwoPlaces(kind))
    weights = engine.get_parameters()
    weights["first.weight"] *= 100
    weights["first.bias"][:] = offset
    weights["each.weight"][:] = weights["each.bias"][:] = 0
    weights["last.weight"][:, 8:] = -weights["last.weight"][:, :8]
    engine.set_parameters(weights)
    lengths = [np.linalg.norm(update(engine, ROWS.train[n : n + 1], max_norm=1)) for n in range(24)]
    assert engine._dp_sgd._records_at_once and 0.5 < max(lengths) < 1.0001


def test_the_noise_is_gaussian_on_every_weight_and_follows_the_key():
    engine = started(lambda: Net(spare=nn.Linear(100, 100)))
    noise = update(engine, ROWS.train, noise=50) - update(engine, ROWS.train)
    assert noise.all() and stats.kstest(noise / (50 * 0.3 / 24), "norm").pvalue > 0.01
    same, other = (update(engine, ROWS.train, noise=50, key=key) for key in (KEY, b"k" * 32))
    assert np.corrcoef(noise, same)[0, 1] > 0.999 and abs(np.corrcoef(noise, other)[0, 1]) < 0.05


def test_batches_are_poisson_sampled_and_an_empty_one_gets_its_noise():
    sizes = []
    engine = started(lambda: Net(lambda self, h: sizes.append(len(h)) or h, spare=nn.Linear(100, 100)))
    update(engine, ROWS.train)
    sizes.clear()
    found = update(engine, ROWS.train, Hyperparameters(1, 1, 0.001, steps=200), noise=1000)
    counts = np.bincount(np.minimum(sizes, 3))
    counts[0] = 200 - len(sizes)
    chances = stats.binom.pmf(range(3), 24, 1 / 24)
    assert stats.chisquare(counts, 200 * np.append(chances, 1 - chances.sum())).pvalue > 0.01
    assert found.std() == pytest.approx(0.3 * 200**0.5, rel=0.03)


def test_a_correction_is_added_after_clipping():
    engine = started()
    shift = {name: np.full(values.shape, 5, np.float32) for name, values in engine.get_parameters().items()}
    corrected = update(engine, ROWS.train, correction=Correction(shift=shift))
    assert corrected == pytest.approx(update(engine, ROWS.train) - 5, abs=1e-5)


@pytest.mark.parametrize(
    ("build", "objective", "message"),
    [
        (lambda: nn.Sequential(Net(), nn.BatchNorm1d(3)), None, "its layer '1' is a BatchNorm"),
        (lambda: Net(lambda self, h: h - h.mean(0) * self.training), None, "depends on the others in its batch"),
        (
            lambda: Net(lambda s, h: s.more.n(h[:, None])[:, 0], n=nn.InstanceNorm1d(1, track_running_stats=True)),
            None,
            "its forward pass changes 'more.n.running_mean'",
        ),
        (lambda: Net(lambda self, h: h.squeeze()), None, "on a batch of one sample, which dp-sgd may draw"),
        (Net, Weighted(), "this loss is not the mean of those"),
    ],
)
def test_a_model_through_which_a_record_could_leak_is_refused(build, objective, message):
    with pytest.raises(UnfitModel, match=message):
        started(build, objective=objective)


def test_dropout_is_not_taken_for_mixing():
    engine = started(lambda: Net(lambda self, h: self.more.drop(h), drop=nn.Dropout(0.5)))
    assert update(engine, ROWS.train).tolist() == update(engine, ROWS.train).tolist()
    assert engine._dp_sgd._records_at_once
