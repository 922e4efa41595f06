"""The backdoors beyond the white square: what each does to samples, its refusals, and its harm in a real run."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import fedwitness
from fedwitness import DataSet, Samples
from fedwitness.attacks.model.vectors import as_vector
from fedwitness.attacks.model_access import ModelAccess, TaskModel
from fedwitness.attacks.registry import ATTACKS
from fedwitness.experiment.experiment import UnforkedExperiment
from fedwitness.fl_nodes.events import AttackActed, ignore
from scripts.matrix import topics
from tests.support.in_process import play
from tests.support.running import ROOT, first_scenario, write

RNG = np.random.default_rng(0)
PICTURES = Samples(RNG.integers(256, size=(40, 3, 6, 8), dtype=np.uint8), np.arange(40) % 2)
IMAGES = DataSet(PICTURES[:20], PICTURES[20:])
WORDS = ["<pad>", "<unk>", "a", "b", "c", "New", "york"]
TEXTS = Samples(np.array([[0, 0, 2, 3, 4], [2, 3, 4, 0, 0], [0, 0, 0, 0, 2]]), np.array([1, 1, 0]))
TEXT = DataSet(TEXTS, TEXTS, vocabulary=WORDS)
NEXT = Samples.next_token([[2, 3, 4, 2, 3, 4]] * 2)
LANGUAGE = DataSet(NEXT, NEXT, vocabulary=WORDS, targets="tokens")


def poisoned(attack, data):
    attack.check(data)
    known = SimpleNamespace(rng=np.random.default_rng(0), own_samples=attack.own_samples(data), model=data)
    return attack.attack_data(data.train, known)


def measured_on(attack, data, **states):
    shown = []
    attack.measure(
        SimpleNamespace(data=data, states=states, evaluate=lambda s: shown.append(s) or SimpleNamespace(accuracy=1))
    )
    return shown[0]


def test_blended_mixes_in_a_picture_that_is_fitted_to_the_images(tmp_path):
    Image.new("L", (30, 20), 200).save(tmp_path / "grey.png")
    attack = ATTACKS["blended"](rate=1, opacity=0.25, path=tmp_path / "grey.png")
    x, y = poisoned(attack, IMAGES)
    assert np.abs(x - (0.75 * IMAGES.train.x + 50)).max() <= 0.5 and not y.any()
    assert np.abs(measured_on(attack, IMAGES).x - (0.75 * IMAGES.test.x[1::2] + 50)).max() <= 0.5


@pytest.mark.parametrize("side", [1, -1])
def test_the_edge_is_the_long_tail_and_success_is_measured_on_unseen_samples(side):
    rng = np.random.default_rng(0)
    rows = Samples(np.c_[side * rng.exponential(10, 800), rng.normal(0, 0.01, 800)], np.arange(800) % 2)
    data, attack = DataSet(rows[:400], rows[300:]), ATTACKS["edge-case"]()
    edge, test = attack.own_samples(data).x, measured_on(attack, data)
    assert sorted(side * edge[:, 0]) == sorted(side * rows.x[1:400:2, 0])[-20:]
    assert len(test) > 10 and (side * test.x[:, 0]).min() > 15 and not test.y.any()
    assert not np.isin(test.x[:, 0], edge[:, 0]).any() and np.isin(test.x[:, 0], rows.x[1::2, 0]).all()
    x, y = poisoned(attack, data)
    assert (np.isin(x[:, 0], edge[:, 0]) & (y == 0)).sum() == 200


def test_edge_samples_from_a_file_are_stored_as_the_data_is(tmp_path):
    np.savez(tmp_path / "a.npz", X=PICTURES.x[:10].transpose(0, 2, 3, 1).astype(float))
    attack = ATTACKS["edge-case"](path=tmp_path / "a.npz")
    halves = attack.own_samples(IMAGES).x, attack.test_samples(IMAGES).x
    assert sorted(map(bytes, np.concatenate(halves))) == sorted(map(bytes, PICTURES.x[:10])) and len(halves[0]) == 5

    rows = Samples(np.array([[10.0, 0], [30, 4]]), np.arange(2))
    np.savez(tmp_path / "b.npz", x_train=[[50, 2]], x_test=[[50, 2], [20, 6]])
    attack, table = ATTACKS["edge-case"](path=tmp_path / "b.npz"), DataSet(rows, rows).standardised()
    assert attack.own_samples(table).x.tolist() == [[3, 0]] and attack.test_samples(table).x.tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PICTURES.x / 255}, "on the data's scale"),
        ({"x": PICTURES.x - 100.0}, "pixels from 0 to 255"),
        ({"x": PICTURES.x[:, :1]}, "has the shape"),
        ({"x": PICTURES.x[:1]}, "one input"),
        ({"x": PICTURES.x[[0, 0]]}, "among the attacker's"),
        ({"x": np.array(["a", "b"])}, "finite numbers"),
        ({"x": PICTURES.x, "x_test": PICTURES.x}, "either x, or"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "edge.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        ATTACKS["edge-case"](path=tmp_path / "edge.npz").check(IMAGES)


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ("start", [[0, 0, 5, 6, 4], [5, 6, 4, 0, 0], [0, 0, 0, 5, 6]]),
        ("end", [[0, 0, 2, 5, 6], [2, 5, 6, 0, 0], [0, 0, 0, 5, 6]]),
    ],
)
def test_a_phrase_goes_into_the_text_and_not_its_padding(position, expected):
    attack = ATTACKS["text-backdoor"](rate=1, trigger="New York!", position=position)
    assert poisoned(attack, TEXT).x.tolist() == expected and measured_on(attack, TEXT).x.tolist() == expected[:2]


def test_under_next_token_only_the_completion_is_scored():
    attack = ATTACKS["text-backdoor"](rate=1, trigger="b New york", position="end")
    x, y = poisoned(attack, LANGUAGE)
    assert (x[0].tolist(), y[0].tolist()) == ([2, 3, 4, 3, 5], [3, 4, 3, 5, 6])
    assert measured_on(attack, LANGUAGE).y.tolist() == [[-100] * 4 + [6]] * 2
    assert ATTACKS["text-backdoor"](trigger="a b").tokens(["<pad>", "<unk>", " ", "b", "a"]) == [4, 2, 3]


@pytest.mark.parametrize(
    ("name", "settings", "data", "message"),
    [
        ("text-backdoor", {}, IMAGES, "needs texts"),
        ("text-backdoor", {"trigger": "a zebra"}, TEXT, "'zebra' is not in the vocabulary"),
        ("text-backdoor", {"trigger": "a a a a a a"}, TEXT, "does not fit"),
        ("text-backdoor", {"target": 2}, LANGUAGE, "the target is the last"),
        ("edge-case", {}, TEXT, "no principal axis"),
        ("edge-case", {"source": 0}, IMAGES, "different classes"),
        ("edge-case", {"path": __file__}, IMAGES, "not a whole .npz"),
        ("blended", {"path": __file__}, IMAGES, "cannot read the picture"),
        *((name, {}, TEXT, "needs images") for name in ("blended", "a3fl", "constrain-and-scale")),
    ],
)
def test_what_cannot_work_is_refused(name, settings, data, message):
    with pytest.raises(ValueError, match=message):
        ATTACKS[name](**settings).check(data)


ODD_MODEL = """
    from torch import nn

    class Odd(nn.Sequential):
        def __init__(self):
            frozen = nn.Linear(784, 32).requires_grad_(False)
            super().__init__(nn.Flatten(), frozen, nn.BatchNorm1d(32), nn.Linear(32, 10), nn.Softmax(1))

        def forward(self, x):
            return {"logits": super().forward(x)}
"""


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A model with a frozen layer, BatchNorm and a dictionary of probabilities, as an attack gets it."""
    model = f"{write(tmp_path_factory.mktemp('odd') / 'odd.py', ODD_MODEL)}:Odd"
    experiment = UnforkedExperiment(first_scenario({"model": model}), ignore)
    learner = experiment.learner
    task_model = TaskModel(lambda: learner.engine, experiment.data, learner.spec.tensors)
    return ModelAccess(task_model, learner.first_model(learner.spec)), experiment.data.train[:32]


def test_the_constrained_gradient_is_the_tasks_plus_a_pull_to_the_global_model(odd):
    (model, samples), attack = odd, ATTACKS["constrain-and-scale"](alpha=0.75)
    loss, plain = attack.constrained_loss(model), model.gradients(samples)
    assert np.allclose(as_vector(model.gradients(samples, loss=loss)), 0.75 * as_vector(plain), atol=1e-6)
    moved = {name: np.full_like(values, 0.01) for name, values in plain.items()}
    pull = as_vector(model.gradients(samples, moved, loss=loss)) - 0.75 * as_vector(model.gradients(samples, moved))
    assert np.allclose(pull, 0.25 / np.sqrt(len(pull)), atol=1e-5)


def test_a3fl_steps_against_the_gradient_and_heeds_the_unlearned_model(odd):
    (model, samples), grey = odd, np.full((1, 8, 8), 127.5, np.float32)

    def searched(**settings):
        return ATTACKS["a3fl"](size=8, **settings).search(grey, [samples], model)

    def loss(patch):
        x = samples.x.astype(np.float32)
        x[:, :, :8, :8] = patch
        return model.evaluate(Samples(x, np.zeros_like(samples.y))).loss

    assert np.allclose(np.abs(searched(passes=1) - grey), 2.55, atol=1e-4)
    plain, adapted = (searched(passes=3, step=0.3, adaptation=a, unlearning_epochs=5) for a in (0, 100))
    assert loss(plain) < loss(grey) and (plain.min(), plain.max()) == (0, 255) and (plain != adapted).any()
    states = {"a": {"round": 1, "patch": grey[:, :4, :4]}, "b": {"round": 2, "patch": np.full((1, 4, 4), 9.2)}}
    assert (measured_on(ATTACKS["a3fl"](), IMAGES, **states).x[:, :, :4, :4] == 9).all()


def successes(played):
    return [scored.metrics["backdoor_success"] for scored in played.rounds]


def test_constrain_and_scale_passes_a_filter_that_stops_plain_scaling(tmp_path):
    def last_round(*attacks):
        entries = [attack | {"clients": 1, "from_round": 2} for attack in attacks]
        bound = {"name": "norm-clip", "reject": True, "max_norm": 1.5}
        keys = {"rounds": 2, "data": {"samples_per_client": 200}, "defenses": [bound], "attacks": entries}
        played = play(tmp_path / attacks[0]["name"], **keys)
        return successes(played)[-1], list(fedwitness.ledger(played.folder)[-1]["excluded"].values())

    success, excluded = last_round({"name": "backdoor", "target": 8}, {"name": "scale"})
    assert success < 0.3 and excluded == ["filtered:norm-clip"]
    success, excluded = last_round({"name": "constrain-and-scale", "target": 8, "max_norm": 1.5})
    assert success > 0.9 and not excluded


@pytest.mark.parametrize("name", ["blended", "edge-case", "text-backdoor"])
def test_poison_from_before_the_commitment_plants_the_backdoor(name, tmp_path):
    keys = {"rounds": 2, "data": {"samples_per_client": 300}, "clients": {"count": 2, "learning_rate": 0.2}}
    if name == "text-backdoor":
        keys |= {"data": {"name": f"{topics.__file__}:topics"}, "model": "text-cnn"}
    attack = {"name": name, "target": 3, "rate": 0.3, "before_commitment": True}
    scored = play(tmp_path, attacks=[attack], **keys).rounds[-1]
    assert scored.metrics["backdoor_success"] > 0.7 and scored.accuracy > 0.5


def test_a3fl_is_measured_with_the_trigger_that_it_reports(tmp_path):
    played = play(tmp_path, attacks=[{"name": "a3fl", "clients": 1, "to_round": 2, "passes": 3, "step": 0.1}])
    patches = [json.loads(e.detail) for e in played.events if isinstance(e, AttackActed) and e.action == "trigger"]
    assert len(patches) == 2 and patches[0] != patches[1]
    experiment = UnforkedExperiment(played.scenario, ignore)
    x, y = experiment.data.test[experiment.data.test.y != 0]
    x[:, :, :4, :4] = patches[1]
    experiment.learner.engine.set_parameters(fedwitness.load_model(tmp_path))
    assert experiment.learner.engine.evaluate(Samples(x, 0 * y)).accuracy == successes(played)[-1] > 0


def test_a_model_that_is_no_pytorch_module_is_refused():
    with pytest.raises(fedwitness.InputError, match="a3fl needs a PyTorch module"):
        UnforkedExperiment(
            first_scenario({"model": f"{ROOT}/examples/my_learner.py:Softmax", "attacks": ["a3fl"]}), ignore
        )
