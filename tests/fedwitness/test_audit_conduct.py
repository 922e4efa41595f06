"""What nodes sign on a sound ledger. One lie gives one exact finding."""

import numpy as np
import pytest

import fedwitness
from tests.support.history import History, member, model

EVERYONE = ["client-0", "client-1", "client-2"]


@pytest.fixture
def findings(tmp_path):
    def read():
        report = fedwitness.audit(tmp_path)
        assert report.unchecked == []
        return [(f.kind, f.code, f.node_id, f.round_id, f.block) for f in report.findings]

    return read


def against_server(code, round_id=1, block=10):
    return [("proof", code, "server", round_id, block)]


def test_an_honest_history_with_every_kind_of_event_has_no_finding(history, findings, ledger, consortium):
    history.start(min_samples=20, min_clients=2, rounds=3)
    history.change_members("nodeAdmit", member=member(history.signers["client-3"]))
    history.join("client-3")
    history.all_publish()
    history.publish_global(excluded={"client-0": "too-few-samples"})
    first, second, third = history.opening["cohort"]
    history.decline(first)
    history.publish_local(third)
    history.publish_global(excluded={first: "declined", second: "absent", third: "too-few-clients"})
    History(ledger, consortium, history.nodes, "another").start().play_to_the_end()
    assert findings() == []


@pytest.mark.parametrize(
    "forge",
    [
        lambda h: model(0),
        lambda h: h.average(["client-0", "client-1"]),
        lambda h: h.average(EVERYONE) | {"w": h.average(EVERYONE)["w"] * np.float32(1.00001)},
        lambda h: h.average(EVERYONE) | {"steps": np.array(7)},
        lambda h: model(np.nan),
        lambda h: {"other": np.zeros(1)},
    ],
    ids=["unchanged", "one-left-out", "slightly-off", "buffer", "nan", "other-tensors"],
)
def test_a_wrong_average_is_proof_against_the_server(history, findings, forge):
    history.start().all_publish()
    history.publish_global(forge(history))
    assert findings() == against_server("wrong-aggregate")


def test_later_rounds_that_are_right_add_no_finding(history, findings):
    history.start().all_publish()
    history.publish_global(model(5))
    history.play_to_the_end()
    assert findings() == against_server("wrong-aggregate")


def test_another_cpus_rounding_is_no_finding(history, findings):
    history.start().all_publish()
    right = history.average(EVERYONE)
    history.publish_global(right | {"w": np.nextafter(right["w"], np.float32(99))})
    assert findings() == []


def test_the_declared_learning_rate_is_the_one_checked(history, findings):
    history.start(server_learning_rate=0.5).all_publish()
    history.publish_global(model(5.75, steps=2))  # Half way from 0 to the mean, 11.5.
    assert findings() == []
    history.all_publish()
    history.publish_global()
    assert findings() == against_server("wrong-aggregate", 2, 14)


def test_a_skipped_round_must_keep_the_model(history, findings):
    history.start().publish_global(model(5), dict.fromkeys(EVERYONE, "absent"))
    assert findings() == against_server("wrong-aggregate", block=7)


@pytest.mark.parametrize(
    "lie",
    [{"test_accuracy": 0.76}, {"training_accuracy": None}, {"training_loss": 0.1}, {"num_samples": 101}],
)
def test_wrong_figures(history, findings, lie):
    history.start().all_publish()
    history.publish_global(**lie)
    assert findings() == against_server("wrong-figures")


@pytest.mark.parametrize("cohort", [["client-0", "client-2"], []])
def test_a_rigged_cohort(history, findings, cohort):
    history.start().all_publish()
    history.publish_global(cohort=cohort)
    assert findings() == against_server("wrong-cohort", round_id=2)


@pytest.mark.parametrize(
    "reason", ["too-few-samples", "too-large", "non-finite", "wrong-shape", "wrong-dtype", "unreadable"]
)
def test_a_false_reason_for_exclusion(history, findings, reason):
    history.start().all_publish()
    history.publish_global(excluded={"client-1": reason})
    assert findings() == against_server("false-exclusion")


def test_a_true_reason_is_only_a_suspicion_about_the_client(history, findings):
    history.start().publish_local("client-1", model(np.nan))
    history.all_publish()
    history.publish_global(excluded={"client-1": "non-finite"})
    assert findings() == [("suspicion", "unusable-model", "client-1", 1, 10)]


def test_including_a_record_that_should_be_out(history, findings):
    history.start(min_samples=20).all_publish()
    history.publish_global()
    assert findings() == against_server("wrong-inclusion")


def test_including_a_file_that_should_be_out(history, findings):
    history.start().publish_local("client-1", model(np.inf))
    history.all_publish()
    history.publish_global(model(1))
    assert findings() == against_server("wrong-inclusion")


def test_skipping_a_round_that_had_enough_models(history, findings):
    history.start().all_publish()
    history.publish_global(excluded=dict.fromkeys(EVERYONE, "too-few-clients"))
    assert findings() == against_server("wrong-quorum")


def test_averaging_too_few_models(history, findings):
    history.start(min_clients=2).publish_local("client-0")
    history.publish_global(excluded={"client-1": "absent", "client-2": "absent"})
    assert findings() == against_server("wrong-quorum", block=8)


def test_a_first_model_that_does_not_fit_the_task(history, findings):
    history.start(first={"w": np.zeros(1)})
    assert findings() == against_server("unusable-global-model", block=6)


def test_a_false_size_is_proof_against_its_signer(history, findings):
    history.start().publish_local("client-1", size=5)
    assert findings() == [("proof", "wrong-size", "client-1", 1, 7)]


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        *((reason, "transfer-failed") for reason in ("fetch-timeout", "unreachable", "damaged", "wrong-digest")),
        ("absent", "absent-with-record"),
    ],
)
def test_one_partys_word_is_a_suspicion_that_leaves_the_verdict_valid(history, findings, tmp_path, reason, code):
    history.start().all_publish()
    history.publish_global(excluded={"client-1": reason})
    assert findings() == [("suspicion", code, "client-1", 1, 10)]
    assert fedwitness.audit(tmp_path).verdict == "valid"


def test_a_failed_download_is_a_suspicion(history, findings):
    history.start().decline("client-2", "fetch-timeout")
    assert findings() == [("suspicion", "download-failed", "client-2", 1, 7)]


@pytest.mark.parametrize("setting", ["aggregator", "defenses"])
def test_a_rule_that_the_ledger_names_is_never_run_and_never_passed(history, tmp_path, setting):
    (tmp_path / "rule.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    rule = {"name": f"{tmp_path / 'rule.py'}:Rule", "parameters": {}}
    history.start(**{setting: rule if setting == "aggregator" else [rule]}).play_to_the_end()
    report = fedwitness.audit(tmp_path)
    assert (report.verdict, [u.code for u in report.unchecked]) == ("incomplete", ["aggregate"] * 2)
    assert not (tmp_path / "ran").exists()


def test_nothing_checked_is_no_pass(ledger, tmp_path):
    assert fedwitness.audit(tmp_path).verdict == "incomplete"


def test_what_the_owner_may_do_is_no_finding_but_is_shown(history, findings, tmp_path):
    history.start(rounds=1).change_members("nodeRemove", member_id="client-1")
    history.all_publish()
    history.publish_global(hyperparameters={"epochs": 0})
    history.finish()
    assert findings() == []
    notes = [(note.code, note.node_id) for note in fedwitness.audit(tmp_path).notes]
    assert notes == [("members-changed", "client-1"), ("hyperparameters-changed", "server")]


NORM_CLIP = {"name": "norm-clip", "parameters": {"max_norm": 28.0, "reject": True}}  # The lengths are 24, 27 and 29.


def test_a_filter_is_held_to_its_rule(history, findings):
    history.start(defenses=[NORM_CLIP]).all_publish()
    history.publish_global(excluded={"client-2": "filtered:norm-clip"})
    assert findings() == []
    history.all_publish()
    history.publish_global(excluded={"client-0": "filtered:norm-clip"})
    assert findings() == against_server("false-exclusion", 2, 14)


def test_including_what_the_rule_filters(history, findings):
    history.start(defenses=[NORM_CLIP]).all_publish()
    history.publish_global()
    assert findings() == against_server("wrong-inclusion")


def test_a_skip_for_a_precondition_that_was_met(history, findings):
    history.start().all_publish()
    history.publish_global(excluded=dict.fromkeys(EVERYONE, "precondition:fedavg"), skipped="by-rule")
    assert findings() == against_server("false-exclusion")


def test_a_near_tie_that_went_the_other_way_is_unchecked(history, tmp_path):
    at_the_bound = NORM_CLIP | {"parameters": {"max_norm": 12 * 6**0.5 + 1e-12, "reject": True}}
    history.start(defenses=[at_the_bound]).all_publish()
    history.publish_global(excluded={"client-2": "filtered:norm-clip"})
    report = fedwitness.audit(tmp_path)
    assert (report.verdict, report.findings) == ("incomplete", [])


@pytest.mark.parametrize(
    ("weights", "more", "proved"),
    [(None, {}, []), (model(3), {}, ["wrong-aggregate"]), (None, {"client-2": "unreachable"}, ["false-exclusion"])],
)
def test_a_repair_is_held_to_its_parents_round(history, consortium, tmp_path, weights, more, proved):
    history.start().all_publish()
    child = History(history.ledger, consortium, history.nodes, "repair")
    child.opening, child.answers, child.weights = history.opening, history.answers, history.weights
    parent = {"task_id": "task", "round_id": 1, "sha256": history.opening["sha256"], "reason": ""}
    history.play_to_the_end()
    child.create(parent=parent | {"without": ["client-1"]}).join("server")
    child.publish_global(weights, {"client-1": "removed"} | more)
    proofs = [finding for finding in fedwitness.audit(tmp_path).findings if finding.kind == "proof"]
    assert [(f.code, f.node_id, f.task_id, f.round_id) for f in proofs] == [(c, "server", "repair", 1) for c in proved]
