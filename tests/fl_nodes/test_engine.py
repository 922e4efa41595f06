"""The tuned training path against PyTorch's ordinary one."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.data.sets.mnist import SAMPLE_FOLDER, MnistSample
from fedwitness.fl_nodes.learning import models
from fedwitness.fl_nodes.learning.engine import Hyperparameters, Score, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.learning.layers import Halve


@pytest.fixture(scope="module")
def data():
    return MnistSample().shape(SAMPLE_FOLDER)


def engine_for(build, data):
    return start_engine(build, data, "cpu", 0)[0]


def textbook(name):
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    convolutions = [(nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for i, o in ((1, 16), (16, 32))]
    head = nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*convolutions[0], *convolutions[1], *head)


@pytest.mark.parametrize(
    ("name", "settings", "optimizer"),
    [
        ("mlp", (0.05,), partial(torch.optim.SGD, lr=0.05)),
        ("cnn", (0.05,), partial(torch.optim.SGD, lr=0.05)),
        ("mlp", (0.05, "sgd", 0.9), partial(torch.optim.SGD, lr=0.05, momentum=0.9)),
        ("mlp", (0.001, "adam"), torch.optim.Adam),
    ],
)
def test_training_and_scores_equal_the_textbook_loop(data, name, settings, optimizer):
    engine, reference = engine_for(lambda: getattr(models, name)((1, 28, 28), 10), data), textbook(name)
    reference.load_state_dict({key: torch.from_numpy(value) for key, value in engine.get_parameters().items()})
    samples = data.train[:110]
    x, y = (torch.tensor(samples.x).float() - data.mean[0]) / data.std[0], torch.tensor(samples.y)

    score = engine.train(samples, Hyperparameters(1, 32, *settings), np.random.default_rng(1))
    rng, optimiser, loss_sum = np.random.default_rng(1), optimizer(reference.parameters()), 0
    rng.integers(2**32)  # The engine's first draw seeds the libraries.
    for batch in torch.from_numpy(rng.permutation(110)).split(32):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(reference(x[batch]), y[batch])
        loss.backward()
        optimiser.step()
        loss_sum += loss.item() * len(batch)

    for key, value in engine.get_parameters().items():
        np.testing.assert_allclose(value, reference.state_dict()[key], atol=1e-4)
    assert score.loss == pytest.approx(loss_sum / 110, abs=1e-4)
    scores = reference(x).detach()
    expected = Score(
        int((scores.argmax(1) == y).sum()) / 110,
        pytest.approx(nn.functional.cross_entropy(scores, y).item(), abs=1e-3),
    )
    assert engine.evaluate(samples) == expected


@pytest.mark.parametrize("shape", [(2, 3, 8, 6), (2, 3, 7, 9), (1, 1, 2, 3)])
def test_pooling_without_gradients_gives_the_same_values(shape):
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    inputs[0, 0, 1, 1] = torch.nan
    with torch.no_grad():
        torch.testing.assert_close(Halve()(inputs), nn.MaxPool2d(2)(inputs), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", sorted(models.MODELS.keys() - {"lstm-lm"}))
def test_more_threads_give_every_built_in_model_the_same_score(data, name):
    if "vocabulary" in (wanted := inspect.signature(models.MODELS[name]).parameters) and "input_shape" not in wanted:
        data = text_data()
    known = {"input_shape": data.input_shape, "classes": data.classes, "vocabulary": data.vocabulary}
    engine = engine_for(partial(models.MODELS[name], **{key: known[key] for key in known.keys() & wanted}), data)
    samples = data.test[np.arange(600) % len(data.test)]
    assert engine.evaluate(samples, threads=2) == engine.evaluate(samples)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model_trains_with_adam_as_the_module_does(data):
    def trained(build):
        engine = engine_for(build, data)
        engine.train(data.train[:16], Hyperparameters(1, 8, 0.01, "adam"), np.random.default_rng(0))
        return engine.get_parameters()["3.weight"]

    np.testing.assert_allclose(
        trained(lambda: torch.jit.script(textbook("mlp"))), trained(lambda: textbook("mlp")), atol=1e-5
    )


def test_a_model_of_nans_is_never_right(data):
    engine = engine_for(lambda: textbook("mlp"), data)
    engine.set_parameters({key: value * np.nan for key, value in engine.get_parameters().items()})
    assert engine.evaluate(data.test).accuracy == 0


def test_no_samples_give_no_figures(data):
    engine = engine_for(lambda: textbook("mlp"), data)
    assert engine.train(data.train[:0], Hyperparameters(1, 32, 0.1), np.random.default_rng(0)) == Score(None, None)
    assert engine.evaluate(data.test[:0]) == Score(None, None)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "a model", "torch.nn.Module, a Keras model or an object with"),
        (lambda: nn.Linear(784, 10), r"fails on inputs of shape \[2, 1, 28, 28\]"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), r"\[2, 10\], not \[2, 3\]"),
    ],
)
def test_an_unfit_model_is_explained(data, build, message):
    with pytest.raises(UnfitModel, match=message):
        engine_for(build, data)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.LazyLinear(10), 0

    def forward(self, inputs):
        self.calls += 1
        return self.layer(inputs.flatten(1)) / self.calls


def test_nothing_passes_from_one_client_to_the_next(data):
    engine = engine_for(Counting, data)
    base = engine.get_parameters()

    def trained():
        engine.set_parameters(base)
        engine.train(data.train[:100], Hyperparameters(1, 32, 0.05), np.random.default_rng(0))
        return engine.get_parameters()["layer.weight"]

    first = trained()
    assert (first == trained()).all() and (first != base["layer.weight"]).any()


@pytest.mark.parametrize("build", [Counting, partial(models.cnn, (1, 28, 28), 10)])
def test_weights_go_in_from_read_only_arrays_and_come_out_as_copies_or_views(data, build):
    engine = start_engine(build, data, "cpu", 0, may_train_privately=False)[0]
    first = engine.get_parameters()
    given = {name: np.broadcast_to(values + 1, values.shape) for name, values in first.items()}
    engine.set_parameters(given)
    for name, values in engine.view_parameters().items():
        assert (values == first[name] + 1).all() and values.flags.c_contiguous and not values.flags.writeable
    engine.train(data.train[:8], Hyperparameters(1, 8, 0.05), np.random.default_rng(0))
    assert all((given[name] == values + 1).all() for name, values in first.items())


def test_batch_norm_trains_on_a_client_with_one_sample(data):
    engine = engine_for(lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.BatchNorm1d(10)), data)
    base = engine.get_parameters()
    engine.train(data.train[:1], Hyperparameters(2, 32, 0.05), np.random.default_rng(0))
    trained = engine.get_parameters()
    assert (trained["1.weight"] != base["1.weight"]).any() and (trained["2.running_var"] == 1).all()


def text_data():
    samples = Samples(np.random.default_rng(0).integers(0, 20_002, (8, 200)), np.arange(8))
    return DataSet(samples, samples, 14, vocabulary=[f"word{n}" for n in range(20_002)])


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("nlafl-emnist", 1_199_882),
        ("nlafl-fashion", 225_034),
        *((name, None) for name in ("resnet", "densenet", "fado-cnn")),
    ],
)
def test_the_image_models_learn(data, name, published):
    engine, tensors = start_engine(lambda: models.MODELS[name]((1, 28, 28), 10), data, "cpu", 0)
    assert published in (None, sum(np.prod(tensor.shape) for tensor in tensors))
    first, later = (
        engine.train(data.train[:64], Hyperparameters(n, 16, 0.003, "adam"), np.random.default_rng(0)) for n in (1, 4)
    )
    assert later.loss < 0.8 * first.loss


def test_glove_is_frozen_and_the_rest_is_the_papers_size(tmp_path):
    data = text_data()
    (tmp_path / "glove.txt").write_text(f"word7{' 0.5' * 100}\nunused{' 1' * 100}\n")
    engine, tensors = start_engine(
        lambda: models.nlafl_dbpedia(data.vocabulary, 14, tmp_path / "glove.txt"), data, "cpu", 0
    )
    assert sum(np.prod(tensor.shape) for tensor in tensors if not tensor.buffer) == 222_862
    engine.train(data.train, Hyperparameters(1, 4, 0.1), np.random.default_rng(0))
    embedding = engine.get_parameters()["0.weight"]
    assert (embedding[7] == 0.5).all() and embedding.sum() == 50


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_repeats_itself_and_agrees_with_the_cpu(data):
    def trained(device):
        engine = start_engine(lambda: models.cnn((1, 28, 28), 10), data, device, 0)[0]
        engine.train(data.train[:128], Hyperparameters(1, 32, 0.05), np.random.default_rng(0))
        return engine.get_parameters()["0.weight"]

    assert (trained("cuda") == trained("cuda")).all()
    np.testing.assert_allclose(trained("cuda"), trained("cpu"), atol=1e-2)
