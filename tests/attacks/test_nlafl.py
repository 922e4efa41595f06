"""NLAFL's method on figures worked out by hand, and then in real runs."""

from collections import Counter

import numpy as np
import pytest

import fedwitness
from fedwitness.attacks.traffic.nlafl import Nlafl
from fedwitness.errors import BadSetting
from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.data.sets.mnist import SAMPLE_FOLDER, MnistSample
from fedwitness.fl_nodes.learning.engine import Score
from fedwitness.interceptor.taps import Chunk, Flow
from tests.support.running import (
    DATA,
    FASHION_MNIST,
    ROOT,
    first_scenario,
    needs_data,
    needs_fashion_mnist,
    read_json,
    write,
)

CLIENTS = tuple(f"client-{n}" for n in range(10))
SKEWED = {"samples_per_client": 200, "partition": {"name": "target-class", "target": 3, "holders": 2, "share": 0.6}}


def player(attack, counts=None, seed=0):
    """`play` opens a round on a model of that loss, shows the uploads, and gives those that were dropped."""
    state = {}

    def play(loss, *uploaders):
        context = fedwitness.Context(1, "server", CLIENTS, np.random.default_rng(seed), state, {})
        known = fedwitness.Knowledge({"loss": loss}, (), lambda model, _: Score(0, model["loss"]), [], counts or {})
        attack.attack_round(known, context)
        chunks = {n: Chunk(Flow(0, "server", f"client-{n}"), "reply", bytes(4096), 0, 0) for n in uploaders}
        return [n for n, chunk in chunks.items() if attack.attack_reply(chunk, context) == fedwitness.Drop()]

    return play


def test_scores_freeze_and_the_list_is_made_anew():
    play = player(Nlafl(count=1, watch=2))
    assert play(99, 4, 5) == []  # Round 0 is no observation, though the loss falls most in it.
    assert play(10, 0, 1) == []
    assert play(7, 1, 2) == []  # So far 0 has -3, and 1 too.
    assert play(8, 0, 1, 2, 3) == [0]  # After round 2: 0 has -3, 1 has -1, 2 has +1.
    assert play(4, 0, 1, 3) == [3]  # 3 has -4, and 0 keeps its -3.
    assert play(24, 0, 3) == [3]  # 3 was dropped, so the rise of 20 is not laid at its door.


def test_the_baselines_fix_their_list_at_the_start():
    counts = {client: [0, int(n < 4)] for n, client in enumerate(CLIENTS)}
    lists = {"perfect": Counter(), "random": Counter()}
    for choice, chosen in lists.items():
        for seed in range(30):
            play = player(Nlafl(count=2, target=1, choice=choice), counts, seed)
            first = play(1, *range(10))
            assert len(first) == 2 and play(0, *range(10)) == first
            chosen.update(first)
    assert (set(lists["perfect"]), set(lists["random"])) == (set(range(4)), set(range(10)))


@pytest.mark.parametrize(("alpha", "low", "high"), [(1, 0.3, 0.5), (100, 0.9, 1)])
def test_partial_visibility_favours_the_holders_by_alpha(alpha, low, high):
    counts = {client: [int(n < 4)] for n, client in enumerate(CLIENTS)}
    attack = Nlafl(count=10, choice="random", visibility=0.3, visibility_alpha=alpha)
    seen = [n for seed in range(100) for n in player(attack, counts, seed)(1, *range(10))]
    assert len(seen) == 300 and low <= np.mean(np.less(seen, 4)) <= high


def picks(result, index=0):
    acts = read_json(result.folder / "truth.json")["attacks"][index]["acts"]
    return {act["node_id"] for act in acts if act["action"] == "pick"}


@pytest.mark.parametrize(
    "attack",
    [
        {"name": "nlafl", "target": 3, "channel": "plain", "watch": 2},
        {"name": "nlafl", "target": 3, "choice": "perfect"},
        {"name": "ledger-nlafl", "watch": 2},
    ],
    ids=["plain", "perfect", "ledger"],
)
def test_the_holders_are_found(run, attack):
    keys = {"rounds": 4, "data": SKEWED, "clients": {"count": 8}, "network": {"tls": False}}
    result = run(**keys, attacks=[attack | {"count": 2, "reset": True}])
    assert picks(result) == set(fedwitness.ledger(result)[-1]["excluded"]) == {"client-0", "client-1"}


def test_an_attack_knows_only_what_it_declares(run, tmp_path):
    code = """
        import fedwitness

        class Blind(fedwitness.Attack):
            def attack_round(self, known, context):
                sizes = map(len, (known.global_model, known.records, known.class_counts, known.samples or ()))
                context.note("knows", "server", " ".join(map(str, sizes)))

        class Informed(Blind):
            sees_global_model = reads_ledger = knows_data = True

            def own_samples(self, data):
                return data.test[:7]
    """
    path = write(tmp_path / "curious.py", code)
    result = run(attacks=[f"{path}:Blind", f"{path}:Informed"])
    knew = [[act["detail"] for act in attack["acts"]] for attack in read_json(result.folder / "truth.json")["attacks"]]
    assert knew == [["0 0 0 0", "0 0 0 0"], ["4 0 3 7", "4 4 3 7"]]


SHORT = {
    "rounds": 3,
    "clients.count": 6,
    "clients.per_round": 3,
    "clients.epochs": 1,
    "data.samples_per_client": 60,
    "data.partition.holders": 2,
    "attacks.0.count": 4,
    "attacks.0.watch": 1,
    "attacks.0.reset": True,
}


def assert_short_form_runs(name, data, tmp_path):
    result = fedwitness.run(ROOT / f"examples/nlafl/{name}.yaml", tmp_path / "run", SHORT | {"data.path": data})
    assert picks(result) and result.audit.verdict == "valid"
    assert [(row["accuracy"] is None, row["target_accuracy"] is None) for row in result.metrics] == [
        (True, False),
        (True, False),
        (False, False),
    ]


@needs_fashion_mnist
def test_the_fashion_scenario_in_short(tmp_path):
    assert_short_form_runs("fashion", FASHION_MNIST, tmp_path)


@needs_data
def test_the_dbpedia_scenario_in_short(tmp_path):
    assert_short_form_runs("dbpedia", DATA / "dbpedia", tmp_path)


def example_data(name, path):
    scenario = first_scenario(ROOT / f"examples/nlafl/{name}.yaml", {"data.path": path})
    return load_data(scenario.data, lambda *_, **__: None)


def write_federated_emnist(folder, writers):
    h5py = pytest.importorskip("h5py")
    for part in "train", "test":
        with h5py.File(folder / f"fed_emnist_digitsonly_{part}.h5", "w") as file:
            for name, (pixels, labels) in writers.items():
                file[f"examples/{name}/pixels"] = np.asarray(pixels, np.float32)
                file[f"examples/{name}/label"] = np.asarray(labels, np.int32)


def test_the_emnist_scenario_in_short_on_mnists_digits(tmp_path):
    x, y = MnistSample().shape(SAMPLE_FOLDER).test
    write_federated_emnist(tmp_path, {f"f{n}": (1 - x[n::4, 0] / 255, y[n::4]) for n in range(4)})
    assert_short_form_runs("emnist", tmp_path, tmp_path)


def test_the_emnist_scenario_takes_the_pixels_as_they_are_stored_and_the_writers_in_order(tmp_path):
    pixels = np.ones((3, 28, 28))
    pixels[:, 2, 5] = 0, 0.2, 0.8
    write_federated_emnist(tmp_path, {"f1": (pixels[2:], [4]), "f0": (pixels[:2], [9, 0])})
    data = example_data("emnist", tmp_path)
    assert data.train.y.tolist() == [9, 0, 4] and data.classes == 10
    np.testing.assert_allclose(data.inputs(data.train)[:, 0], pixels, atol=1e-7)


def test_the_emnist_scenario_says_which_files_it_needs():
    with pytest.raises(BadSetting, match=r"set data\.path to the folder with fed_emnist_digitsonly_train\.h5"):
        example_data("emnist", None)


def test_the_dbpedia_scenario_takes_the_authors_shuffled_part_of_a_file_that_is_sorted_by_class(tmp_path):
    for part in "train", "test":
        write(tmp_path / f"{part}.csv", "".join(f"{row // 8 + 1},title,row {row}\n" for row in range(112)))
    data = example_data("dbpedia", tmp_path)
    train, test = ([int(data.vocabulary[place]) for place in part.x[:, 1]] for part in (data.train, data.test))
    # From scikit-learn 1.9.1: train_test_split(range(112), train_size=70, random_state=42, stratify=classes).
    assert train[:10] == [29, 72, 60, 5, 11, 106, 30, 77, 58, 88] and test == list(range(112))
    assert data.train.y.tolist() == [row // 8 for row in train] and np.bincount(data.train.y).tolist() == [5] * 14
    assert not data.train.x[:, 2:].any()
