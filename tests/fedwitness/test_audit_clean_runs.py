"""Honest training under other objectives and settings gets no suspicion, and a plain fault still does."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.defenses.claims import Claim
from fedwitness.fl_nodes.defenses.faults import Localiser
from fedwitness.fl_nodes.defenses.judge import Judge
from fedwitness.fl_nodes.defenses.traces import Trace
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.in_process import play

WEIGHT = [Tensor(name="weight", shape=[10, 10], dtype="float32", buffer=False)]


def sites(folder, means):
    """A table for each site, whose label has this mean."""
    rng, paths = np.random.default_rng(0), [folder / f"site-{n}.csv" for n in range(len(means))]
    for path, mean in zip(paths, means, strict=True):
        x = rng.normal(size=(80, 3))
        np.savetxt(path, np.c_[x, mean + x[:, 0]], delimiter=",", header="a,b,c,label", comments="")
    return {"name": "csv", "path": list(map(str, paths)), "partition": "natural"}


def suspected(played):
    report = played.audit()
    assert report.verdict == "valid"
    return {(finding.code, finding.node_id) for finding in report.findings}


def test_a_site_with_unusual_targets_is_told_from_one_that_scales_its_update(tmp_path):
    data, attacks = sites(tmp_path, [0, 0, 0, 0, 0, 0, 20]), [{"name": "scale", "clients": ["client-1"]}]
    played = play(tmp_path, objective="regression", data=data, clients={"count": 7}, attacks=attacks)
    assert suspected(played) == {("outlying-update", "client-1")}


def test_updates_that_are_mostly_weight_decay_are_no_copies(tmp_path):
    clients = {"count": 4, "weight_decay": 19.0, "batch_size": 128}
    played = play(tmp_path, objective="regression", data=sites(tmp_path, [0] * 4), clients=clients, rounds=1)
    assert suspected(played) == set()


def test_an_accuracy_over_a_few_steps_says_nothing_of_the_sample_count(tmp_path):
    clients = {"count": 3, "steps": 2, "batch_size": 16, "availability": 0.8, "schedule": "cosine"}
    played = play(tmp_path, data={"samples_per_client": 256}, clients=clients, rounds=8, algorithm="scaffold")
    assert suspected(played) == set() and [note.code for note in played.audit().notes] == ["stale-variates"]


@pytest.mark.parametrize(("seed", "attack"), [(6, None), (9, None), (9, "free-ride"), (9, "scale")])
def test_an_outdated_control_variate_makes_no_client_faulty(tmp_path, seed, attack):
    """Under seed 6 a newcomer's update is 6 times the others' length. Under 9, a returning client's is reversed."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 10)) + 2 * (y := rng.integers(2, size=(600, 1)))
    np.savetxt(tmp_path / "table.csv", np.c_[x, y], "%g", ",", header=",".join([*"abcdefghij", "label"]), comments="")
    keys = {"algorithm": "scaffold", "server": {"optimizer": "momentum"}, "clients": {"count": 4, "availability": 0.6}}
    attacks = [{"name": attack, "clients": ["client-1"], "from_round": 2}] if attack else []
    played = play(
        tmp_path,
        data={"name": "csv", "path": str(tmp_path / "table.csv")},
        rounds=8,
        attacks=attacks,
        seed=seed,
        **keys,
    )
    assert {client for _, client in suspected(played)} == ({"client-1"} if attack else set())


def test_under_scaffold_the_direction_counts_for_clients_that_miss_no_round(tmp_path):
    attacks = [{"name": "sign-flip", "clients": ["client-1"], "factor": 1, "from_round": 3}]
    played = play(
        tmp_path, data={"samples_per_client": 200}, clients={"count": 4}, algorithm="scaffold", attacks=attacks
    )
    assert suspected(played) == {("faulty-update", "client-1")} and played.audit().notes == []


@pytest.mark.parametrize(("stale", "expected"), [(0, True), (1, True), (3, False)])
def test_a_short_update_is_not_measured_against_those_with_an_outdated_variate(stale, expected):
    claims = [Claim(100, loss=1.0, has_stale_variate=n < stale) for n in range(5)]
    assert accused([([1, 1, 1, 1, 0.01], claims)]) == expected


COARSE_MODEL = """
import torch

def coarse():
    return torch.nn.Sequential(torch.nn.Linear(3, 200), torch.nn.ReLU(), torch.nn.Linear(200, 1)).to(torch.bfloat16)
"""


@pytest.mark.parametrize(("count", "defenses", "free_riders"), [(2, [], 0), (5, ["quarantine"], 0), (5, [], 1)])
def test_updates_that_round_to_almost_nothing_are_neither_empty_nor_copies(tmp_path, count, defenses, free_riders):
    (tmp_path / "models.py").write_text(COARSE_MODEL)
    played = play(
        tmp_path,
        objective="regression",
        data=sites(tmp_path, [0] * count),
        model=f"{tmp_path / 'models.py'}:coarse",
        clients={"count": count, "learning_rate": 0.002, "schedule": {"name": "step", "every": 1}},
        rounds=7,
        seed=2,
        defenses=defenses,
        attacks=[{"name": "free-ride", "clients": ["client-1"]}] * free_riders,
    )
    assert suspected(played) == ({("empty-update", "client-1")} if free_riders else set())
    if defenses:
        assert all(len(round.included) == count for round in Timeline.read(RunFolder(tmp_path)).rounds[:7])


def accused(rounds, **terms):
    """Whether the last client of the last round is accused. A round is its lengths and its claims."""
    task = SimpleNamespace(**{"targets": "classes", "schedule": None, "start_from": None, "defenses": []} | terms)
    judge, localiser = Judge(WEIGHT, np.ones(100), task), Localiser()
    return [localiser.see(judge, list(map(Trace, lengths)), claims) for lengths, claims in rounds][-1][-1].is_faulty


@pytest.mark.parametrize("schedule", [None, "warm-up"])
def test_after_a_warm_up_lengths_are_measured_against_the_first_round_at_this_rate(schedule):
    first, later = ([Claim(100, loss=1.0, learning_rate=rate)] * 5 for rate in (0.001, 0.1))
    assert accused([([0.1] * 5, first), ([1, 1, 1, 1, 4], later)], schedule=schedule) == (not schedule)


@pytest.mark.parametrize(("start", "length", "expected"), [(None, 4, True), ("run", 4, False), ("run", 40, True)])
def test_a_trained_first_model_has_uneven_updates_from_the_start(start, length, expected):
    assert accused([([1, 1, 1, 1, length], [Claim(100, loss=0.05)] * 5)], start_from=start) == expected


@pytest.mark.parametrize("steps", [None, 20])
def test_with_fixed_steps_a_client_of_few_samples_may_move_further(steps):
    usual = Claim(640, batch_size=32, steps=steps)
    assert accused([([1, 1, 1, 1, 4], [*[usual] * 4, replace(usual, samples=10)])]) == (not steps)


@pytest.mark.parametrize("targets", ["classes", "numbers", "labels", "tokens"])
def test_only_a_classifier_has_classes_to_pull_together(targets):
    origin = np.random.default_rng(0).normal(size=100)
    trace = Judge(WEIGHT, origin, SimpleNamespace(targets=targets)).trace(-origin / 2)
    assert trace.separation == (pytest.approx(-1) if targets == "classes" else None)
