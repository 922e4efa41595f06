"""The objectives' losses and metrics against their definitions, and users' own objectives."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedwitness.errors import BadSetting
from fedwitness.experiment.training import declared_objective, engine_options
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning import models, scoring
from fedwitness.fl_nodes.learning.engine import Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.objectives.base import Objective
from fedwitness.fl_nodes.objectives.classification import Classification
from fedwitness.fl_nodes.objectives.metrics import ClassAccuracy, TargetAccuracy
from fedwitness.fl_nodes.objectives.multi_label import MultiLabel
from fedwitness.fl_nodes.objectives.next_token import NextToken
from fedwitness.scenarios.resolving import as_written, resolve
from tests.fl_nodes.test_training_settings import Learner
from tests.support.models import Net, blobs
from tests.support.objective_data import counting, labelled

DETECTION = ("auc", "f1", "sensitivity", "specificity")


def started(build, data, objective):
    return start_engine(build, data, "cpu", 0, 32, objective=objective)[0]


def train(engine, data, epochs=1, rate=0.1, optimizer="sgd", batch_size=32):
    return engine.train(data.train, Hyperparameters(epochs, batch_size, rate, optimizer), np.random.default_rng(0))


def scored(objective, logits, y):
    """All metrics of a model that gives these logits, 7 samples at a time."""
    samples = Samples(np.asarray(logits, np.float32), np.asarray(y))
    data = DataSet(samples, samples, samples.x.shape[1], targets=objective.targets)
    scorer = scoring.Scorer(objective, data, "loss", None)
    return scorer.score(data.test, lambda some: np.split(some.x, range(7, len(some), 7)), all_metrics=True)


def by_definition(scores, predicted, actual):
    """The macro averages over the columns, with the AUC from every pair."""
    found = {name: [] for name in DETECTION}
    for score, said, is_positive in zip(scores.T, predicted.T, actual.T, strict=True):
        pairs = score[is_positive][:, None] - score[~is_positive]
        found["auc"] += [(np.sign(pairs.round(12)).mean() + 1) / 2] if pairs.size else []
        found["sensitivity"] += [said[is_positive].mean()] if is_positive.any() else []
        found["specificity"] += [1 - said[~is_positive].mean()] if not is_positive.all() else []
        if (said | is_positive).any():
            found["f1"].append(1 - (said ^ is_positive).sum() / (said.sum() + is_positive.sum()))
    return {name: pytest.approx(np.mean(values), abs=1e-12) for name, values in found.items()}


@pytest.fixture(params=["one block", "many blocks", "many passes"])
def any_memory(request, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr(scoring, "_BLOCK", 50)
    if request.param == "many passes":
        monkeypatch.setattr(scoring, "_KEPT", 50)


@pytest.mark.usefixtures("any_memory")
@pytest.mark.parametrize("classes", [2, 5])
def test_classification_metrics_with_ties_and_an_absent_class(classes):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(12, classes)).astype(np.float32)[rng.integers(12, size=90)], rng.integers(4, size=90)
    y, asked = y % classes, np.arange(classes)[1:] if classes == 2 else np.arange(classes)
    probabilities = torch.tensor(logits).double().softmax(1).numpy()[:, asked]
    expected = by_definition(probabilities, logits.argmax(1)[:, None] == asked, y[:, None] == asked)
    assert scored(Classification(), logits, y).metrics == expected


@pytest.mark.usefixtures("any_memory")
def test_multi_label_metrics():
    rng = np.random.default_rng(0)
    logits, y = rng.integers(-2, 3, (90, 4)).astype(np.float32), rng.random((90, 4)) < [0, 0.2, 0.5, 1]
    score, is_right = scored(MultiLabel(), logits, y), (logits > 0) == y
    assert score.metrics == by_definition(logits, logits > 0, y) | {"exact_match": is_right.all(axis=1).mean()}
    loss = functional.binary_cross_entropy_with_logits(torch.tensor(logits), torch.tensor(y).float())
    assert (score.accuracy, score.loss) == pytest.approx((is_right.mean(), loss.item()))


def test_undefined_metrics_are_none_and_sure_models_keep_their_order():
    found = scored(Classification(), [[1, 0], [2, 0]], [0, 0]).metrics
    assert found == {"auc": None, "f1": None, "sensitivity": None, "specificity": 1}
    assert scored(Classification(), [[0, 90], [0, 80]], [1, 0]).metrics["auc"] == 1
    assert scored(Classification(), [[0, 90, 0], [0, 80, 0]], [1, 0]).metrics["auc"] == 1
    engine = started(lambda: Net(2), data := blobs(2), Classification())
    engine.set_parameters({name: values * np.nan for name, values in engine.get_parameters().items()})
    assert engine.evaluate(data.test, all_metrics=True).metrics == dict.fromkeys(DETECTION)


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK", 2**16)
    monkeypatch.setattr(scoring, "_KEPT", 2**17)
    samples = Samples(np.random.default_rng(0).normal(size=(8000, 4)), np.arange(8000) % 20)
    engine = started(lambda: Net(1000), DataSet(samples, samples, 1000), Classification())
    tracemalloc.start()
    score = engine.evaluate(samples, all_metrics=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 1000 * 4 / 3 and score.metrics["auc"] == pytest.approx(0.5, abs=0.02)


def test_clients_work_out_only_what_they_need():
    data = blobs(2)
    assert not started(lambda: Net(2), data, Classification()).evaluate(data.test).metrics
    by_auc = started(lambda: Net(2), data, Classification("auc"))
    assert by_auc.evaluate(data.test).of("auc") == by_auc.evaluate(data.test, 2, all_metrics=True).metrics["auc"]


@pytest.mark.parametrize("ending", [torch.sigmoid, functional.logsigmoid, lambda z: {"logits": z}])
def test_multi_label_learns_whatever_the_model_ends_in(ending):
    data = labelled()
    plain, other = (started(lambda end=end: Net(3, end), data, MultiLabel()) for end in (lambda z: z, ending))
    assert train(other, data, 30, 0.5).loss == pytest.approx(train(plain, data, 30, 0.5).loss, rel=1e-3)
    assert other.evaluate(data.test).of("f1") > 0.85


def test_a_softmax_cannot_give_several_labels():
    with pytest.raises(UnfitModel, match="ends in a softmax"):
        started(lambda: Net(3, lambda z: z.softmax(1)), labelled(), MultiLabel())


def test_one_label_may_come_without_its_axis():
    data = labelled(1)
    flat, column = (started(lambda e=e: Net(1, e), data, MultiLabel()) for e in (torch.squeeze, lambda z: z))
    assert train(flat, data, 3) == train(column, data, 3)
    assert flat.evaluate(data.test) == column.evaluate(data.test)


def test_the_built_in_language_model_learns_to_count():
    data = counting()
    engine = started(lambda: models.MODELS[NextToken.default_model](data.vocabulary, data.classes), data, NextToken())
    assert engine.evaluate(data.test).of("perplexity") == pytest.approx(data.classes, rel=0.1)
    train(engine, data, 12, 0.02, "adam")
    score = engine.evaluate(data.test)
    assert score.accuracy == 1 and score.of("perplexity") < 1.2
    assert engine.evaluate(many := data.test[np.arange(3000) % 20], threads=2) == engine.evaluate(many)


def test_a_hugging_face_model_gets_its_own_loss_and_gradient():
    transformers = pytest.importorskip("transformers")
    data, sizes = counting(), {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=data.classes, bos_token_id=0, eos_token_id=0, **sizes)
    engine = started(lambda: transformers.GPT2LMHeadModel(config), data, NextToken())
    train(engine, data, 2, 0.02, "adam")
    model, (x, y) = engine.module().eval(), map(torch.tensor, data.train)
    # It shifts the labels itself.
    loss = model(functional.pad(x, (0, 1)), labels=torch.cat([x[:, :1], y], 1)).loss
    score = engine.evaluate(data.train)
    assert (score.loss, score.of("perplexity")) == pytest.approx((loss.item(), loss.exp().item()), rel=1e-5)
    loss.backward()
    for name, gradient in engine.gradients(data.train).items():
        np.testing.assert_allclose(gradient, model.get_parameter(name).grad, atol=1e-5)


def test_a_language_model_that_sees_later_tokens_is_refused():
    class BothWays(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.memory = nn.Embedding(12, 4), nn.GRU(4, 6, batch_first=True, bidirectional=True)

        def forward(self, inputs):
            return self.memory(self.embedding(inputs))[0]

    with pytest.raises(UnfitModel, match="depend on later tokens"):
        started(BothWays, counting(), NextToken())


class Doubled(Classification):
    def loss(self, outputs, targets):
        return 2 * super().loss(outputs, targets)


class Margin(Classification):
    metric, higher_is_better = "margin", True

    def metrics(self, outputs, targets):
        return {"margin": (outputs[np.arange(len(targets)), targets] - outputs.mean(axis=1)).mean()}


@dataclass(frozen=True)
class Scaled(Classification):
    factor: float = 1.0
    metric: str = "loss"

    def loss(self, outputs, targets):
        return self.factor * super().loss(outputs, targets)


class Hinge(Objective):
    def loss(self, outputs, targets):
        return functional.multi_margin_loss(outputs, targets)


def test_an_own_loss_is_the_one_trained_on_and_the_one_reported():
    data = blobs(3)
    own, plain = (started(lambda: Net(3), data, objective) for objective in (Doubled(), Classification()))
    training = train(own, data, rate=0.1), train(plain, data, rate=0.2)
    for doubled, usual in training, [engine.evaluate(data.test, all_metrics=True) for engine in (own, plain)]:
        assert (doubled.accuracy, doubled.metrics) == (usual.accuracy, usual.metrics)
        assert doubled.loss == pytest.approx(2 * usual.loss)


def test_an_objective_from_scratch_has_a_loss_and_no_accuracy():
    engine = started(lambda: Net(3), data := blobs(3), Hinge())
    assert train(engine, data).accuracy is None
    many = data.test[np.sort(np.arange(2500) % 65)]
    expected = Hinge().loss(engine.module()(torch.tensor(many.x)), torch.tensor(many.y)).item()
    score = engine.evaluate(many, all_metrics=True)
    assert (score.accuracy, score.loss, score.metrics) == (None, pytest.approx(expected, rel=1e-5), {})


@pytest.mark.parametrize(
    ("objective", "metric", "higher_is_better"),
    [
        ({"name": "classification", "metric": "auc"}, "auc", True),
        ({"name": "classification", "metric": "loss"}, "loss", False),
        ("multi-label", "f1", True),
        ("next-token", "perplexity", False),
        (f"{__file__}:Margin", "margin", True),
        ({"name": f"{__file__}:Margin", "metric": "loss"}, "loss", False),
        ({"name": f"{__file__}:Scaled", "factor": 3.0}, "loss", False),
    ],
)
def test_a_task_declares_the_metric_and_its_direction(objective, metric, higher_is_better):
    declared = declared_objective(resolve(as_written(resolve({"objective": objective}))))
    assert (declared.metric, declared.higher_is_better) == (metric, higher_is_better)


def test_plain_classification_is_not_declared_and_an_own_metric_reaches_the_clients():
    assert resolve({}).objective.parameters == {"metric": "accuracy"} and declared_objective(resolve({})) is None
    options = engine_options(resolve({"objective": f"{__file__}:Margin"}))
    engine = start_engine(lambda: Net(3), data := blobs(3), "cpu", 0, **options)[0]
    before = engine.evaluate(data.test).of("margin")
    train(engine, data, 5)
    assert engine.evaluate(data.test).of("margin") > before + 0.5


class Undirected(Classification):
    metric = "margin"


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"name": "classification", "metric": "rmse"}, "one of accuracy, loss, auc"),
        (f"{__file__}:Undirected", "set higher_is_better"),
        (f"{__file__}:Objective", "must define `loss`"),
    ],
)
def test_an_unclear_objective_is_refused_with_the_scenario(objective, message):
    with pytest.raises(BadSetting, match=message):
        resolve({"objective": objective})


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"loss": lambda _, z, y: functional.cross_entropy(z, y, reduction="none")}, "a tensor of one number"),
        ({"loss": lambda _, z, y: (z.argmax(1) != y).float().mean()}, "that has a gradient"),
        ({"keras_loss": lambda _, z, y: z}, "PyTorch model, and the objective Own has no `loss` of its own"),
        ({"metrics": lambda _, z, y: {"auc": 1}}, "a metric 'auc' already"),
        ({"metrics": lambda _, z, y: {"best": z.max(axis=1)}}, "'best' must be a number"),
        ({"metrics": lambda _, z, y: {"=1+1": 1}}, "needs a short name"),
        ({"metrics": lambda _, z, y: {}["x"]}, "Own fails: KeyError"),
        ({"metric": "margin"}, "its metric is 'margin', and it gives only loss, accuracy, auc"),
    ],
)
def test_a_faulty_objective_is_refused_before_training(methods, message):
    with pytest.raises(UnfitModel, match=message):
        started(lambda: Net(3), blobs(3), type("Own", (Classification,), methods)())


@pytest.mark.parametrize(("objective", "message"), [(Doubled(), "Doubled cannot"), (Classification("auc"), "no auc")])
def test_an_own_learner_is_refused_what_its_two_figures_cannot_give(objective, message):
    assert started(Learner, data := labelled(), MultiLabel("accuracy")).evaluate(data.test).accuracy == 0.5
    with pytest.raises(UnfitModel, match=message):
        started(Learner, blobs(2), objective)


@pytest.mark.parametrize("metric", [ClassAccuracy(), TargetAccuracy()])
def test_metrics_that_need_classes_say_so(metric):
    with pytest.raises(ValueError, match="it needs classes"):
        metric.check(labelled())


def test_small_steps_add_up_in_bfloat16():
    def build():
        return nn.Sequential(nn.Linear(4, 3)).to(torch.bfloat16)

    engine = started(build, data := blobs(3), Classification())
    engine.set_parameters(ones := {name: np.ones_like(values) for name, values in engine.get_parameters().items()})
    train(engine, data, epochs=25, rate=0.001)  # Each step is below half of bfloat16's spacing at 1.
    assert (engine.get_parameters()["0.weight"] != ones["0.weight"]).any()
