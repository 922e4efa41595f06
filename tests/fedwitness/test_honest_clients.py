"""Convergence, two classes and unequal sites are ordinary. They get no suspicion, and do not hide a faulty client."""

import numpy as np
import pytest

import fedwitness

ADAM = {"optimizer": "adam", "learning_rate": 0.01}
# The sizes and prevalences of the sites, how far the classes lie apart, and the clients' settings.
CASES = {
    "converged": ([400] * 6, [0.5] * 6, 1.2, ADAM),
    "unequal prevalence": ([600] * 6, [0.05, 0.1, 0.1, 0.15, 0.2, 0.5], 0.3, {}),
    "unequal sizes": ([41, 81, 200, 400, 1500], [0.9, 0.2, 0.5, 0.4, 0.3], 0.6, {"epochs": 2}),
}


@pytest.fixture
def train(tmp_path):
    def train(case, out="run", **keys):
        (sizes, prevalences, gap, settings), rng = CASES[case], np.random.default_rng(7)
        sites = np.repeat(np.arange(len(sizes)), sizes)
        y = rng.random(len(sites)) < np.take(prevalences, sites)
        x = rng.normal(size=(len(y), 12)) + gap * np.outer(2 * y - 1, rng.normal(size=12))
        np.savez(tmp_path / "sites.npz", x=x, y=y.astype(int), groups=sites)
        data = {"name": "npz", "path": tmp_path / "sites.npz", "partition": "natural"}
        scenario = {"rounds": 20, "data": data, "clients": {"count": len(sizes), **settings}, "report": False}
        return fedwitness.run(scenario | {"workers": 1} | keys, tmp_path / out)

    return train


def named(result):
    """Whom the audit suspects. `localize` must accuse the same, in the same rounds."""
    report, rounds = fedwitness.audit(result), fedwitness.localize(result)
    accused = {one.round_id: one.accused for one in rounds if one.accused}
    assert {round_id: list(clients) for (_, round_id), clients in report.accused.items()} == accused
    assert {finding.node_id for finding in report.findings} == {c for clients in accused.values() for c in clients}
    assert fedwitness.localize(result, len(rounds)) == rounds[-1:]
    return accused


@pytest.mark.parametrize("case", CASES)
def test_a_clean_run_has_no_suspicion_and_loses_no_update_to_quarantine(train, case):
    result = train(case, defenses=["quarantine"], server={"weighting": "samples"})
    assert (named(result), sum(row["excluded"] for row in result.metrics)) == ({}, 0)


@pytest.mark.parametrize("case", CASES)
def test_wrong_labels_in_a_late_round_are_still_found(train, case):
    attack = {"name": "label-flip", "clients": ["client-3"], "from_round": 12}
    assert named(train(case, rounds=12, attacks=[attack])) == {12: ["client-3"]}


def test_a_long_update_is_found_after_convergence_too(train):
    attack = {"name": "noise", "std": 0.3, "clients": ["client-1"], "from_round": 15}
    assert named(train("converged", rounds=15, attacks=[attack])) == {15: ["client-1"]}


def test_with_the_first_rounds_pruned_convergence_is_still_no_fault(train):
    assert named(train("converged", keep_models=5)) == {}


def test_a_repair_after_convergence_goes_by_its_parents_first_round(train):
    with fedwitness.debug(train("converged")) as debugger:
        debugger.goto(15)
        assert fedwitness.audit(debugger.restart()).findings == []


def test_clients_that_diverge_together_are_not_accused(run):
    (found,) = fedwitness.localize(run(rounds=1, clients={"count": 3, "learning_rate": 1e9}, report=False))
    assert (found.accused, len(found.unchecked)) == ([], 3)


def test_a_reversed_update_is_found_with_two_classes(train):
    attacks = [{"name": "sign-flip", "clients": ["client-1"]}]
    accused = named(train("unequal prevalence", rounds=4, attacks=attacks))
    assert {client for clients in accused.values() for client in clients} == {"client-1"}
