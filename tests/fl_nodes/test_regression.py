"""Regression against least squares."""

import numpy as np
import pytest
import torch
from torch import nn

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.objectives.registry import OBJECTIVES


def fitted(columns, *ending, **methods):
    """A linear model on labels that lie far from 0, and whose columns differ in scale."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(160, 3)).astype(np.float32)
    y = (x @ rng.normal(size=(3, columns)) + rng.normal(size=(160, columns))) * [5000, 3][:columns] + 200_000
    data = DataSet(Samples(x[:100], y[:100]), Samples(x[100:], y[100:]), targets="numbers")
    model = nn.Sequential(nn.Linear(3, columns), *ending)
    engine, _ = start_engine(
        lambda: model, data, "cpu", 0, objective=type("Own", (OBJECTIVES["regression"],), methods)()
    )
    assert engine.train(data.train, Hyperparameters(80, 100, 0.3), rng).accuracy is None
    return engine, data


@pytest.mark.parametrize(("columns", "ending"), [(1, []), (1, [nn.Flatten(0)]), (2, [])])
def test_it_finds_the_least_squares_fit_and_scores_it_in_the_labels_units(columns, ending):
    engine, data = fitted(columns, *ending)
    train, test = (np.column_stack([part.x, np.ones(len(part))]) for part in (data.train, data.test))
    errors = test @ np.linalg.lstsq(train, data.train.y)[0] - data.test.y
    score = engine.evaluate(data.test, all_metrics=True)
    expected = {
        "rmse": np.sqrt(np.mean(errors**2)),
        "mae": np.mean(np.abs(errors)),
        "r2": np.mean(1 - np.sum(errors**2, 0) / np.sum((data.test.y - data.test.y.mean(0)) ** 2, 0)),
    }
    assert score.metrics == pytest.approx(expected, rel=1e-4)
    assert (score.accuracy, score.loss) == (None, pytest.approx(np.mean((errors / data.target_std) ** 2), rel=1e-4))
    assert engine.evaluate(data.test).of("rmse") == score.of("rmse")


def test_r2_is_undefined_where_the_label_does_not_vary():
    engine, data = fitted(1)
    score = engine.evaluate(data.test[:1], all_metrics=True)
    assert score.of("r2") is None and score.of("rmse") == pytest.approx(score.of("mae"))


@pytest.mark.parametrize(
    ("methods", "name"),
    [
        ({"loss": lambda _, z, y: (z.squeeze(-1) - y).square().mean()}, "loss"),
        ({"loss": lambda _, z, y: (z - y.unsqueeze(1)).abs().mean()}, "loss"),
        ({"metrics": lambda _, z, y: {"bias": z.mean() - y.mean(), "mse": np.square(z[:, 0] - y).mean()}}, "mse"),
    ],
)
def test_code_that_pairs_every_output_with_every_target_is_refused(methods, name):
    with pytest.raises(UnfitModel, match=f"the {name} of the objective Own compares each output"):
        fitted(1, **methods)


def test_a_pairwise_metric_and_one_that_ignores_order_are_taken():
    def metrics(_, z, y):
        return {"bias": z.mean() - y.mean(), "concordance": ((z - z.T) * (y - y.T) > 0).mean()}

    engine, data = fitted(1, metrics=metrics, loss=lambda _, z, y: (z[:, 0] - y[:, 0]).square().mean())
    assert engine.evaluate(data.test, all_metrics=True).of("concordance") > 0.6


def test_a_sigmoid_cannot_give_a_standardised_label():
    with pytest.raises(UnfitModel, match="ends in a sigmoid"):
        fitted(1, nn.Sigmoid())


@pytest.mark.parametrize(("shape", "axes"), [((5,), 0), ((12, 2), (0, 1)), ((3, 4, 4), (0, 2, 3))])
def test_own_tensors_are_standardised_on_request(shape, axes):
    x, y = torch.rand(50, *shape, generator=torch.Generator().manual_seed(0)) * 255, torch.arange(50) / 7
    raw = DataSet(Samples(x[:40], y[:40], np.arange(40)), Samples(x[40:], y[40:]), notes=["kept"])
    inputs = (data := raw.standardised()).inputs(data.train)
    assert np.allclose(inputs.mean(axes), 0, atol=1e-4) and np.allclose(inputs.std(axes), 1, atol=1e-4)
    assert (data.notes, data.target_mean, len(data.train.groups)) == (["kept"], raw.target_mean, 40)
    with pytest.raises(ValueError, match="no scaling yet"):
        data.standardised()
