"""The method of `trace`: its shares add up under every kind of rule, and it accuses attackers alone."""

from functools import cache

import numpy as np
import pytest
from torch import nn

import fedwitness
from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.events import ignore
from fedwitness.forensics.tracing.mixing import find_mix
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from fedwitness.scenarios.schema import Data
from scripts.clean_runs import HEART_COLUMNS
from tests.support.in_process import play
from tests.support.running import DATA, ROOT, needs_data, write

SKEWED = {"partition": {"name": "dirichlet", "alpha": 0.5}, "samples_per_client": 300}
BACKDOOR = [{"name": "backdoor", "clients": ["client-1"]}]


@cache
def digits():
    return load_data(Data(), ignore).test


def stamped(count):
    x, y = digits()[digits().y != 0][:count]
    x[..., :4, :4] = 255
    return x, y


def trace(folder, inputs, references=100, **options):
    reference = (
        tuple(digits()[np.random.default_rng(0).permutation(len(digits()))[:references]]) if references else None
    )
    return fedwitness.trace(folder, inputs, reference=reference, **options)


def unaccounted(found):
    return found.margins[-1] - found.margins[0] - sum(found.contributions.values())


def mislabelled():
    """Any model gets most of these wrong."""
    return digits().x[:8], (digits().y[:8] + 1) % 10


def test_a_weighted_sum_is_divided_by_its_factors():
    rows, factors = np.random.default_rng(0).normal(size=(4, 500)), np.array([0.5, 0, 0.1, 2])
    parts = list(find_mix(lambda: rows, np.ones(4), factors @ rows).parts(lambda: rows))
    np.testing.assert_allclose(parts, factors[:, np.newaxis] * rows, atol=1e-6)


def test_the_median_is_divided_nearly_in_full_and_an_outlier_gets_little_of_what_it_sent():
    rows = np.random.default_rng(0).normal(size=(7, 2000))
    rows[0, :20] += 50
    median = np.median(rows, axis=0)
    parts = np.array(list(find_mix(lambda: rows, np.ones(7), median).parts(lambda: rows)))
    assert np.linalg.norm(parts.sum(axis=0) - median) < 0.05 * np.linalg.norm(median)
    assert parts[:, :20].mean(axis=1).argmax() == 0 and parts[0, :20].mean() < 1


def test_noise_is_in_no_part():
    rows, noise = np.split(np.random.default_rng(0).normal(size=(4, 20_000)), [3])
    parts = find_mix(lambda: rows, np.ones(3), rows.mean(axis=0) + noise[0]).parts(lambda: rows)
    np.testing.assert_allclose(sum(parts), rows.mean(axis=0), atol=0.1)


def normed(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, classes))


def linear(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))


@pytest.mark.parametrize(
    "keys",
    [
        {"server": {"aggregator": "median", "optimizer": "momentum", "learning_rate": 0.7}},
        {"server": {"aggregator": {"name": "centered-clipping", "radius": 0.1}, "optimizer": "adam"}},
        {"server": {"aggregator": "krum"}, "defenses": [{"name": "norm-clip", "max_norm": 0.3}], "model": normed},
        {"algorithm": "scaffold", "clients": {"count": 5, "per_round": 3}},
        {"algorithm": "fednova", "model": normed, "data": {"partition": "dirichlet"}, "rounds": 1},
    ],
    ids=["median and momentum", "rules that remember", "krum and buffers", "scaffold", "fednova"],
)
def test_the_shares_add_up_to_the_change(keys, tmp_path):
    play(tmp_path, **{"clients": {"count": 5}} | keys)
    found = trace(tmp_path, stamped(8), references=20, model=keys.get("model"))
    assert abs(unaccounted(found)) < 0.03 * np.abs(np.diff(found.margins)).sum() + 0.03
    assert sum(found.rounds.values()) == pytest.approx(sum(found.contributions.values()))


def test_a_linear_models_shares_are_what_each_update_does_to_two_classes(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 784)).astype(np.float32)
    np.savez(tmp_path / "two.npz", x=x, y=(x[:, :20].sum(axis=1) > 0).astype(int))
    data = {"name": "npz", "path": str(tmp_path / "two.npz")}
    play(run := tmp_path / "run", data=data, model=linear, rounds=2)
    timeline = Timeline.read(RunFolder(run))
    encoding = timeline.task.model.encoding
    row = (x[0] - encoding.feature_mean) / encoding.feature_std

    def odds(record):
        weights = timeline.load(record.sha256, record.node_id)
        return float(np.diff(weights["1.weight"] @ row + weights["1.bias"])[0])

    wrong = int(odds(timeline.round(2).closing_record.record) > 0)
    found = fedwitness.trace(run, (x[:1], [1 - wrong]), model=linear)
    for one in timeline.rounds:
        for client, local in one.models.items():
            due = (odds(local.record) - odds(one.global_record.record)) / 3 * (1 if wrong else -1)
            assert found.by_round[client][one.number] == pytest.approx(due, abs=1e-4)
    assert set(found.scores.values()) == {None} and "nobody is scored" in found.notes[0]


def test_a_skipped_round_has_no_share(tmp_path):
    decline = [{"clients": ["client-0"], "rounds": [2]}]
    play(tmp_path, clients={"count": 3, "decline": decline}, server={"min_clients": 3})
    found = trace(tmp_path, mislabelled(), references=20)
    assert found.margins[1] == found.margins[2] and [list(rounds) for rounds in found.by_round.values()] == [[1, 3]] * 3


def test_a_model_that_the_server_made_up_is_in_nobodys_share(tmp_path):
    scenario = {"rounds": 2, "clients": {"count": 3}, "data": SKEWED, "workers": 1, "report": False}
    fedwitness.run(scenario | {"attacks": [{"name": "replace-global", "from_round": 2}]}, tmp_path / "run")
    found = trace(tmp_path / "run", mislabelled())
    assert not found.accused and any("In round 2, the server signed another model" in note for note in found.notes)


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_one_input_names_a_backdoor_among_skewed_clients(algorithm, tmp_path):
    play(tmp_path, data=SKEWED, clients={"count": 4}, attacks=BACKDOOR, algorithm=algorithm, rounds=5)
    x, y = stamped(10)
    row = trace(tmp_path, (x, y), references=20).wrong_rows[0]
    found = trace(tmp_path, (x[row : row + 1], y[row : row + 1]))
    assert found.accused == ["client-1"] and "as a backdoor does" in found.notes[0]


def test_the_only_holder_of_a_class_pushes_its_mistakes_and_is_not_accused(tmp_path):
    split = {"partition": {"name": "target-class", "target": 9, "share": 0.7}, "samples_per_client": 300}
    play(tmp_path, data=split, clients={"count": 2}, rounds=4)
    found = trace(tmp_path, tuple(digits()[np.isin(digits().y, [4, 7])]))
    assert found.mistakes[0].predicted == "9" and found.node_rows[0].node == "client-0"
    assert not found.accused


@pytest.mark.parametrize(
    ("attack", "words"),
    [({"name": "label-flip", "source": 7, "target": 2}, "flipped labels"), ({"name": "label-noise"}, "wrong labels")],
)
def test_wrong_labels_are_named(attack, words, tmp_path):
    attacks = [attack | {"clients": ["client-1", "client-2"]}]
    play(tmp_path, data={"samples_per_client": 600}, clients={"count": 5}, rounds=5, attacks=attacks)
    found = trace(tmp_path, tuple(digits()[digits().y == 7][:100]))
    assert found.accused == ["client-1", "client-2"] and words in found.notes[0]


@needs_data
def test_references_from_one_hospital_accuse_no_other(tmp_path):
    cleveland, *_, va = files = sorted((DATA / "heart").glob("processed.*"))
    columns = HEART_COLUMNS.split()
    data = {"name": "csv", "path": list(map(str, files)), "columns": columns, "label": "num", "partition": "natural"}
    data |= {"relabel": {2: 1, 3: 1, 4: 1}, "categorical": ["cp", "restecg", "slope", "thal"]}
    fedwitness.run({"rounds": 10, "data": data, "clients": {"count": 4}, "report": False}, tmp_path / "run")
    row = va.read_text().splitlines()[fedwitness.trace(tmp_path / "run", va).wrong_rows[0]]
    found = fedwitness.trace(tmp_path / "run", write(tmp_path / "row.data", row), reference=cleveland)
    assert not found.accused and "That alone accuses nobody here" in " ".join(found.notes)


def test_an_algorithm_that_sends_more_than_the_model_gets_shares_and_no_scores(tmp_path):
    algorithm = f"{ROOT}/examples/my_algorithm.py:SharedBound"
    play(tmp_path, algorithm=algorithm)
    with pytest.raises(fedwitness.InputError, match="supply it with --rule"):
        trace(tmp_path, mislabelled())
    found = trace(tmp_path, mislabelled(), rules=[algorithm])
    assert set(found.scores.values()) == {None} and found.accounted == pytest.approx(1, abs=0.05)


def test_deleted_models_are_named_as_the_cause(tmp_path):
    scenario = {"rounds": 4, "keep_models": 1, "data": {"samples_per_client": 40}, "workers": 1, "report": False}
    fedwitness.run(scenario, tmp_path / "run")
    with pytest.raises(fedwitness.InputError, match="keep_models: all"):
        trace(tmp_path / "run", mislabelled())
