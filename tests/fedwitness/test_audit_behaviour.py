"""The checks of behaviour, on signed histories whose updates are a common direction plus each client's own noise."""

import random
from fractions import Fraction
from math import comb
from types import SimpleNamespace

import numpy as np
import pytest

import fedwitness
from fedwitness.auditing.checks.attendance import AttendanceCheck, binomial_tail
from fedwitness.auditing.context import AuditContext
from fedwitness.auditing.sketches import Sketcher
from fedwitness.fl_nodes.history import Round, Signed
from tests.support.history import TENSORS, member, model

CLIENTS = [f"client-{n}" for n in range(8)]
ODD = "client-5"
HIDES_ERRORS = {"training_accuracy": 1.0, "training_loss": 1.5}


@pytest.fixture
def play(history, consortium, tmp_path):
    """`spoil` may change a client's update and record, or give its reason for exclusion."""

    def play(spoil, rounds=6, **terms):
        rng, rule = np.random.default_rng(0), {"name": "uniform", "size": 8, "seed": "ab" * 32}
        history.start(
            rounds=rounds, members=[member(consortium.clients[c]) for c in CLIENTS], cohort_rule=rule, **terms
        )
        for round_id in range(1, rounds + 1):
            base, common, excluded, sent = history.weights[history.opening["sha256"]], rng.normal(size=(2, 3)), {}, {}
            for client in CLIENTS:
                samples = {"client-0": 10, "client-1": 30, "client-2": 60}.get(client, 50)
                accuracy = int(rng.integers(samples // 2, 4 * samples // 5)) / samples
                turn = {
                    "update": common + rng.normal(0, 0.3, (2, 3)),
                    "training_accuracy": accuracy,
                    "training_loss": 3 * (1 - accuracy),
                }
                turn |= spoil(round_id, client, turn, sent) or {}
                sent[client] = update = turn.pop("update")
                if reason := turn.pop("reason", None):
                    excluded[client] = reason
                if reason != "absent":
                    history.publish_local(client, base | {"w": (base["w"] + update).astype(np.float32)}, **turn)
            history.publish_global(excluded=excluded)
        report = fedwitness.audit(tmp_path)
        assert report.verdict == "valid"
        return report

    return play


def codes(report):
    return {(finding.code, finding.node_id) for finding in report.findings}


@pytest.mark.parametrize(
    ("change", "code", "statistic"),
    [
        (lambda turn: {"update": 0 * turn["update"]}, "empty-update", "its update is empty"),
        (lambda turn: {"update": 4 * turn["update"]}, "outlying-update", "times the median length"),
        (lambda turn: HIDES_ERRORS, "implausible-accuracy", "times the median client's"),
        (lambda turn: {"training_accuracy": 0.613}, "implausible-samples", "which no count of them gives"),
        (lambda turn: {"hyperparameters": {"epochs": 5}}, "other-hyperparameters", "epochs 5 in place of 1"),
        (lambda turn: {"reason": "absent"}, "often-absent", "6 of 6 times, against 0 of 42"),
    ],
)
def test_one_pattern_gives_one_suspicion_with_its_statistic(play, change, code, statistic):
    (finding,) = play(lambda _, client, turn, __: client == ODD and change(turn)).findings
    assert (finding.code, finding.node_id, finding.round_id) == (code, ODD, 1) and statistic in finding.message


@pytest.mark.parametrize("name", ["classification", "mine.py:WithMoreMetrics"])
def test_an_accuracy_is_tested_only_against_a_loss_that_the_ledger_shows(play, name):
    objective = {"name": name, "targets": "classes", "metric": "f1", "higher_is_better": True}
    report = play(lambda _, client, *__: client == ODD and HIDES_ERRORS, 3, objective=objective)
    is_known = name == "classification"
    assert codes(report) == ({("implausible-accuracy", ODD)} if is_known else set())
    assert any("the ledger cannot show" in note.message for note in report.notes) != is_known


@pytest.mark.parametrize(("bias", "found"), [(2, set()), (3, {("implausible-accuracy", ODD)})])
def test_with_two_classes_a_client_with_less_loss_than_the_others_may_make_no_error(play, bias, found):
    def claim(_, client, *__):
        return {"training_accuracy": 1.0, "training_loss": 0.35} if client == ODD else {"training_loss": 0.5}

    # The bias says which axis of the weights has the classes.
    tensors = [*TENSORS, {"name": "b", "shape": [bias], "dtype": "float32", "buffer": False}]
    spec = {"name": "tiny", "input_mean": [], "input_std": [], "tensors": tensors}
    assert codes(play(claim, first=model(0) | {"b": np.zeros(bias, np.float32)}, model=spec)) == found


def test_an_honest_history_with_one_absence_has_only_a_note(play):
    report = play(lambda round_id, client, *_: (round_id, client) == (2, ODD) and {"reason": "absent"})
    assert (report.findings, [note.node_id for note in report.notes if note.code == "absent"]) == ([], [ODD])


def test_a_default_that_a_client_fills_in_is_no_other_hyperparameter(play):
    assert play(lambda *_: {"hyperparameters": {"epochs": 1, "optimizer": "sgd"}}, 1).findings == []


def test_one_huge_update_is_enough(play):
    report = play(lambda round_id, client, turn, _: (round_id, client) == (4, ODD) and {"update": 10 * turn["update"]})
    assert [(f.code, f.node_id, f.round_id) for f in report.findings] == [("outlying-update", ODD, 4)]


def test_a_copy_names_both_since_the_ledger_cannot_tell_whose_it_was(play):
    report = play(lambda _, client, __, sent: client == ODD and {"update": 1.005 * sent["client-3"]})
    assert codes(report) == {("copied-update", ODD), ("copied-update", "client-3")}


def test_where_an_algorithm_aligns_all_updates_only_a_much_nearer_pair_are_copies(play):
    def aligned(round_id, client, turn, sent):
        return {"update": sent["client-3"] if client == ODD else round_id + turn["update"] / 100}

    report = play(aligned, algorithm={"name": "fedprox", "parameters": {"mu": 0.1}})
    assert codes(report) == {("copied-update", ODD), ("copied-update", "client-3")}


@pytest.mark.parametrize(("present", "attackers"), [(3, 1), (5, 2)])
@pytest.mark.parametrize("is_copied", [False, True])
def test_attackers_far_away_do_not_make_aligned_updates_copies(play, present, attackers, is_copied):
    def aligned(round_id, client, turn, sent):
        if (place := CLIENTS.index(client)) >= present:
            return {"reason": "absent"}
        if is_copied and place == present - 1:
            return {"update": sent[CLIENTS[place - 1]]}
        return {"update": 30 * turn["update"] if place < attackers else 1 + turn["update"] / 100}

    report = play(aligned, 1, algorithm={"name": "fedprox", "parameters": {"mu": 0.1}})
    copies = {client for code, client in codes(report) if code == "copied-update"}
    assert copies == set(CLIENTS[present - 2 : present] if is_copied else ())


def test_an_old_update_on_a_new_model(play):
    first = {}
    report = play(lambda _, client, turn, __: client == ODD and {"update": first.setdefault(ODD, turn["update"])}, 2)
    assert codes(report) == {("stale-update", ODD)}


def test_a_sample_count_with_a_false_factor(play):
    report = play(
        lambda round_id, client, *_: client == ODD and {"training_accuracy": round_id / 10, "training_loss": 2.0}, 8
    )
    (finding,) = report.findings
    assert (finding.code, finding.node_id) == ("implausible-samples", ODD) and "out of 10." in finding.message


@pytest.mark.parametrize("seed", range(3))
def test_light_random_loss_is_one_note_and_hides_no_victim(play, seed):
    rng, victim = random.Random(seed), ODD if seed == 2 else None
    report = play(lambda _, c, *__: rng.random() < (0.7 if c == victim else 0.04) and {"reason": "fetch-timeout"}, 25)
    assert codes(report) == ({("transfer-failed", ODD), ("often-unreachable", ODD)} if victim else set())
    assert "background-loss" in [note.code for note in report.notes]


def test_a_round_in_which_all_are_dropped_is_no_random_loss(play):
    lost = {(3, "client-0"), (7, "client-1"), (9, "client-2")}
    report = play(
        lambda round_id, client, *_: (round_id == 5 or (round_id, client) in lost) and {"reason": "unreachable"}, 20
    )
    assert [(f.code, f.round_id) for f in report.findings] == [("transfer-failed", 5)] * 8


def test_the_binomial_tail_is_exact():
    exact = sum(comb(40, k) * Fraction(1, 10) ** k * Fraction(9, 10) ** (40 - k) for k in range(13, 41))
    assert binomial_tail(13, 40, 0.1) == pytest.approx(float(exact), rel=1e-9)


def test_a_sketch_keeps_lengths_even_of_a_regular_vector():
    for vector in np.ones(100_000), np.arange(50_000.0) % 784, np.ones(7):
        assert np.linalg.norm(Sketcher()(vector)) == pytest.approx(np.linalg.norm(vector), rel=0.07)


@pytest.mark.parametrize("victims", [0, 5])
def test_a_short_drop_of_a_few_among_many_is_not_taken_for_random_loss(victims):
    clients, excused = [f"client-{n}" for n in range(60)], 0
    for seed in range(20):
        rng, attendance = random.Random(seed), AttendanceCheck()
        context = AuditContext(SimpleNamespace(task_id="task"), None, None, fedwitness.AuditReport(), None)
        for round_id in range(1, 46):
            cohort = rng.sample(clients, 10)
            lost = [c for c in cohort if (c in clients[:victims] and round_id > 31 if victims else rng.random() < 0.03)]
            opening = Signed(SimpleNamespace(task_id="task", round_id=round_id, cohort=cohort), 1, "")
            closing = Signed(SimpleNamespace(excluded=dict.fromkeys(lost, "fetch-timeout")), 2, "")
            attendance.on_round(Round(opening, (), dict.fromkeys(cohort, opening), {}, closing), context)
        excused += [finding.code for finding in attendance.on_end(context)] == ["background-loss"]
    assert excused == 0 if victims else excused >= 19
