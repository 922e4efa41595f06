"""Steps, weight decay, corrections, augmentations and an attack's own loss, against loops written out by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedwitness.errors import BadSetting
from fedwitness.experiment.training import engine_options, hyperparameters_of
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.augmentations import Crop, Cutout, Flip, Noise, Rotate
from fedwitness.fl_nodes.learning.engine import Correction, Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.scenarios.resolving import as_written, resolve
from fedwitness.scenarios.training_checks import check_deployed_training
from tests.support.models import Net, blobs

DATA, PLAIN = blobs(3), Hyperparameters(1, 32, 0.1)
_IMAGES = Samples(np.random.default_rng(0).integers(1, 256, (200, 2, 9, 7), np.uint8), np.arange(200) % 2)
IMAGES = DataSet(_IMAGES, _IMAGES, 2, (100.5, 50.5), (4.0, 2.0))


class WithSpare(Net):
    def __init__(self):
        super().__init__(3)
        self.spare = nn.Parameter(torch.ones(2))


def started(build=WithSpare, data=DATA, **options):
    return start_engine(build, data, "cpu", 0, 32, **options)[0]


def on_images(**options):
    return started(lambda: nn.Sequential(nn.Flatten(), nn.Linear(126, 2)), IMAGES, **options)


def after(engine, settings, data=DATA, seed=1, **options):
    score = engine.train(data.train, settings, np.random.default_rng(seed), **options)
    return np.concatenate([values.ravel() for values in engine.get_parameters().values()]).tolist(), score


@pytest.mark.parametrize("is_corrected", [False, True])
@pytest.mark.parametrize(("optimizer", "momentum"), [("sgd", 0), ("sgd", 0.9), ("adam", 0)])
def test_a_correction_and_weight_decay_equal_the_penalised_loss_under_torch_optim(optimizer, momentum, is_corrected):
    engine, rng = started(), np.random.default_rng(0)
    centre, shift = (
        {name: rng.normal(size=values.shape) for name, values in engine.get_parameters().items()} for _ in range(2)
    )
    model, settings = engine.module(), Hyperparameters(1, 32, 0.02, optimizer, momentum, weight_decay=0.3, steps=6)
    found, _ = after(engine, settings, correction=Correction(0.5, centre, shift) if is_corrected else None)

    kind, more = (torch.optim.Adam, {}) if optimizer == "adam" else (torch.optim.SGD, {"momentum": momentum})
    reference, rng = kind(model.parameters(), 0.02, weight_decay=0.3, **more), np.random.default_rng(1)
    rng.integers(2**32)
    for batch in [batch for _ in range(2) for batch in np.split(rng.permutation(97), [32, 64, 96])][:6]:
        reference.zero_grad()
        loss = cross_entropy(model(torch.tensor(DATA.train.x[batch])), torch.tensor(DATA.train.y[batch]))
        for name, value in model.named_parameters() if is_corrected else ():
            loss = loss + (0.25 * (value - torch.tensor(centre[name])) ** 2 + value * torch.tensor(shift[name])).sum()
        loss.backward()
        reference.step()
    np.testing.assert_allclose(found, nn.utils.parameters_to_vector(model.parameters()).detach(), atol=1e-5)
    assert (engine.get_parameters()["spare"] != 1).all() == is_corrected


@pytest.mark.parametrize("correction", [Correction(0.1), Correction(shift={"out.bias": np.ones(1)})])
def test_a_correction_that_does_not_fit_is_an_error(correction):
    with pytest.raises(ValueError, match="the correction"):
        after(started(), PLAIN, correction=correction)


@pytest.mark.parametrize(("epochs", "steps", "taken"), [(2, None, 8), (1, 3, 3), (1, 9, 9), (0, 9, 0)])
def test_step_count_is_the_steps_taken(epochs, steps, taken):
    engine, settings = started(), Hyperparameters(epochs, 32, 1.0, steps=steps)
    after(engine, settings, correction=Correction(shift={"spare": np.ones(2)}))
    assert 1 - engine.get_parameters()["spare"][0] == settings.step_count(97) == taken


def test_whole_epochs_of_steps_give_the_same_model_and_score_as_epochs():
    assert after(started(), replace(PLAIN, steps=8)) == after(started(), replace(PLAIN, epochs=2))


def test_an_own_loss_replaces_the_objectives():
    halved = after(started(), PLAIN, loss=lambda model, x, y: 2 * cross_entropy(model(x), y))
    plain = after(started(), replace(PLAIN, learning_rate=0.2))
    assert halved[0] == plain[0]
    assert (halved[1].accuracy, halved[1].loss) == (None, pytest.approx(2 * plain[1].loss))


def test_gradients_are_the_mean_over_all_samples_and_the_module_is_private():
    engine = started(lambda: nn.Sequential(nn.BatchNorm1d(4), WithSpare()))
    model, before = engine.module().eval(), engine.evaluate(DATA.test)
    cross_entropy(model(torch.tensor(DATA.train.x)), torch.tensor(DATA.train.y)).backward()
    found = engine.gradients(DATA.train)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(found.pop(name), 0 if parameter.grad is None else parameter.grad, atol=1e-6)
        parameter.data.zero_()
    assert not found and engine.evaluate(DATA.test) == before
    assert engine.gradients(DATA.train, lambda model, x, y: model[1].spare.sum())["1.spare"] == pytest.approx(1)


def test_a_record_states_what_was_asked_and_no_more():
    plain = {"epochs": 1, "batch_size": 32, "learning_rate": 0.1, "optimizer": "sgd", "momentum": 0.0}
    assert PLAIN.published() == plain and Hyperparameters.read(plain) == PLAIN
    full = replace(PLAIN, steps=5, weight_decay=0.1, augment=("flip",))
    assert "epochs" not in full.published() and Hyperparameters.read(full.published()) == full
    for change, message in ({"dropout": 1}, "'dropout' is unknown"), ({"steps": 5}, "either epochs or steps"):
        with pytest.raises(ValueError, match=message):
            Hyperparameters.read(plain | change)


def test_steps_and_epochs_exclude_each_other_but_a_stored_scenario_loads():
    with pytest.raises(BadSetting, match=r"replaces clients\.epochs"):
        resolve({"clients": {"steps": 5, "epochs": 2}})
    scenario = resolve({"clients": {"steps": 5, "augment": ["flip", "crop"]}})
    settings = hyperparameters_of(resolve(as_written(scenario)))
    assert (settings.steps, settings.augment) == (5, ("flip", "crop(padding=4)"))


class Learner:
    def get_parameters(self):
        return [np.zeros(2)]

    def set_parameters(self, parameters):
        pass

    def train(self, x, y):
        raise AssertionError("it trained")

    def evaluate(self, x, y):
        return 1.0, 0.5


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"weight_decay": 0.1}, {}, "clients.weight_decay"),
        ({"steps": 2}, {}, "clients.steps"),
        ({"augment": ["noise"]}, {}, "clients.augment"),
        ({}, {"corrects_gradients": True}, "correct its gradients"),
        ({}, {"needs_settings": True}, "parameter `hyperparameters`"),
    ],
)
def test_an_own_learner_refuses_what_it_would_drop(change, options, message):
    engine = started(Learner)
    engine.require(PLAIN, corrects_gradients=False)
    assert after(engine, replace(PLAIN, epochs=0))[1].loss is None
    with pytest.raises(UnfitModel, match=message):
        engine.require(replace(PLAIN, **change), **{"corrects_gradients": False} | options)


def augmented(augmentation):
    """The images before and after, in the stored units."""
    changed = augmentation(IMAGES.inputs(_IMAGES), IMAGES, np.random.default_rng(0))
    return _IMAGES.x, changed * np.reshape(IMAGES.std, (2, 1, 1)) + np.reshape(IMAGES.mean, (2, 1, 1))


def test_flip_mirrors_about_half():
    before, changed = augmented(Flip())
    mirrored, kept = ((changed == one).all(axis=(1, 2, 3)) for one in (before[..., ::-1], before))
    assert (mirrored ^ kept).all() and 70 < mirrored.sum() < 130


def test_crop_takes_every_window_of_the_image_padded_with_black():
    before, changed = augmented(Crop(1))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(before, [(0, 0), (0, 0), (1, 1), (1, 1)]), (9, 7), (2, 3))
    matches = (windows == changed[:, :, None, None]).all(axis=(1, 4, 5))
    assert (matches.sum(axis=(1, 2)) == 1).all() and matches.any(axis=0).all()


def test_rotate_cutout_and_noise():
    before, turned = augmented(Rotate(180))
    assert (turned[..., 4, 3] == before[..., 4, 3]).all()
    assert (turned == before[..., ::-1, ::-1]).all(axis=(1, 2, 3)).any()
    is_cut = (augmented(Cutout(3))[1] == np.reshape(IMAGES.mean, (2, 1, 1))).all(axis=1)
    assert set(is_cut.sum(axis=(1, 2))) == {4, 6, 9}
    assert (augmented(Noise(0.5))[1] - before).std(axis=(0, 2, 3)) == pytest.approx([2, 1], rel=0.05)


def test_augmentation_is_seeded_and_is_rebuilt_from_the_record():
    scenario = resolve({"clients": {"augment": ["flip", {"name": "crop", "padding": 2}, "rotate", "noise"]}})
    settings = Hyperparameters.read(hyperparameters_of(scenario).published())
    first = after(on_images(), settings, IMAGES)
    assert first == after(on_images(), settings, IMAGES) != after(on_images(), replace(settings, augment=()), IMAGES)


@pytest.mark.parametrize(
    ("engine", "text", "message"),
    [
        (started, "flip", "takes images"),
        (on_images, "crop(padding=7)", "less than the images' side of 7"),
        (on_images, "crop(padding=-1)", "greater than or equal to 1"),
        (on_images, "crop(pad=1)", "no parameter 'pad'"),
        (on_images, "mine.py:Jitter", "does not have its code"),
    ],
)
def test_an_augmentation_that_cannot_be_applied_is_refused(engine, text, message):
    with pytest.raises(UnfitModel, match=f"(?s)the augmentation.*{message}"):
        engine().require(replace(PLAIN, augment=[text]), corrects_gradients=False)


def test_an_own_augmentation_trains_in_a_simulation_and_is_refused_in_a_deployment(tmp_path):
    (file := tmp_path / "mine.py").write_text("class Blank:\n    def __call__(self, x, data, rng): return 0 * x\n")
    scenario = resolve({"clients": {"augment": f"{file}:Blank"}})
    engine, settings = on_images(**engine_options(scenario)), hyperparameters_of(scenario)
    before = engine.get_parameters()
    after(engine, settings, IMAGES)
    assert [(before[name] == now).all() for name, now in engine.get_parameters().items()] == [True, False]
    assert settings.augment[0].startswith("mine.py:Blank sha256:")
    with pytest.raises(BadSetting, match="Blank is your own code"):
        check_deployed_training(scenario)
