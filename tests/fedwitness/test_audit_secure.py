"""The audit of secure tasks: one mishap or cheat at a time, and the findings that it must give."""

import numpy as np
import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure import sums
from fedwitness.fl_nodes.algorithms.secure.encoding import Layout, TooCoarse
from fedwitness.fl_nodes.algorithms.secure.server import Coordinator
from tests.support.history import TENSORS, model
from tests.support.secure_task import Schedule, SecureTask


@pytest.fixture
def new_task(ledger, consortium, tmp_path):
    return lambda acts=None, **plan: SecureTask(ledger, consortium, tmp_path, Schedule(acts or {}, **plan)).begin()


def found(task, kind="proof"):
    report = fedwitness.audit(task.folder)
    entries = (*report.findings, *report.unchecked, *report.notes)
    assert "audit-failed" not in {finding.code for finding in entries}, report.unchecked
    return {(finding.node_id, finding.code) for finding in entries if finding.kind == kind}


def delete(task, kind, rounds=None):
    for record in (signed.record for signed in task.signed):
        if isinstance(record, kind) and (not rounds or record.round_id in rounds):
            for path in task.nodes.glob(f"*/models/{record.sha256}.safetensors"):
                path.unlink()


def test_a_clean_task_needs_no_vector_and_unmasks_each_sum_once(new_task, monkeypatch):
    task, unmasked = new_task(groups=2, rounds=2).play(), []
    add_masks = sums.add_masks
    monkeypatch.setattr(sums, "add_masks", lambda *arguments: unmasked.append(add_masks(*arguments)))
    delete(task, records.Masked)
    report = fedwitness.audit(task.folder)
    assert (report.verdict, report.findings, report.checked["rounds"], len(unmasked)) == ("valid", [], 2, 4)
    (note,) = report.notes
    assert note.code == "secure-aggregation" and "cannot exist" in note.message and "8 of the 8" in note.message
    delete(task, records.SumRequest, [2])
    assert found(task, "unchecked") == {("server", "model-missing"), (None, "aggregate")} and not found(task)


@pytest.mark.parametrize(
    ("acts", "codes"),
    [
        ({"server sum": "omit+tag"}, "wrong-sum"),
        ({"server sum": "overflow"}, "wrong-sum unconfirmed-sum"),
        ({"server sum": "double", "server unmask": "give-up"}, "wrong-sum abandoned-sum"),
        ({"server sum": "alter", "server unmask": "vanish"}, "wrong-sum"),
        ({"server roster": "shrink"}, "wrong-quorum wrong-roster"),
        ({"server sum": "shrink"}, "wrong-quorum"),
        ({"server roster": "leave-out"}, "wrong-roster"),
        ({"server roster": "take-unfit", "client-0 key": "few-samples"}, "wrong-inclusion false-exclusion"),
        ({"server sum": "slander"}, "false-exclusion"),
        ({"server sum": "blame"}, "false-exclusion"),
        ({"server unmask": "blame"}, "false-exclusion"),
        ({"server unmask": "retry"}, "abandoned-sum"),
        ({"server roster": [None, "hasty"], "client-0 sum": "silent"}, "unconfirmed-sum wrong-inclusion"),
        ({"server roster": [None, "give-up"], "client-0 sum": "silent"}, "abandoned-sum"),
        ({"server recover": "give-up", "client-0 unmask": "silent"}, "abandoned-sum"),
        ({"server recover": "ask-nobody", "client-0 unmask": "silent"}, "abandoned-sum"),
        ({"server recover": "ask-outsider", "client-0 unmask": "silent"}, "wrong-recovery"),
        ({"server result": "give-up"}, "abandoned-sum"),
        ({"server result": "false-seed"}, "wrong-aggregate"),
        ({"server close": "other-model"}, "wrong-aggregate"),
        ({"server close": "other-figures"}, "wrong-figures"),
        ({"server close": "drop-counted"}, "false-exclusion"),
        ({"server close": "count-dropped", "client-0 roster": "silent"}, "wrong-inclusion"),
    ],
    ids=str,
)
def test_a_cheating_server_is_proved(new_task, acts, codes):
    task = new_task(acts).play()
    assert found(task) == {("server", code) for code in codes.split()}


def test_a_roster_that_mixes_groups_is_proved_and_its_refusal_blames_nobody(new_task):
    task = new_task({"server roster": "mix"}, groups=2).play()
    assert ("server", "wrong-roster") in found(task) and not found(task, "suspicion")


def test_a_sum_of_the_wrong_length_is_proved(new_task, monkeypatch):
    add_up = Coordinator.add_up
    monkeypatch.setattr(Coordinator, "add_up", lambda *arguments: np.append(add_up(*arguments), np.uint64(0)))
    assert found(new_task({"server unmask": "vanish"}).play()) == {("server", "wrong-sum")}


@pytest.mark.parametrize(
    ("acts", "proofs", "suspicions"),
    [
        ({"client-0 roster": "wrong-shape"}, "wrong-vector", ""),
        ({"client-0 roster": "too-large"}, "wrong-vector", ""),
        ({"client-0 sum": "false-tag"}, "wrong-tag", ""),
        ({"client-0 sum": "malformed"}, "wrong-confirmation", ""),
        ({"client-0 unmask": "false-seed"}, "wrong-seed", ""),
        ({"client-0 sum": "false-escrow", "client-0 unmask": "silent"}, "bad-escrow", ""),
        ({"client-0 sum": "junk-escrow", "client-0 unmask": "silent"}, "", "bad-share"),
        ({"client-0 recover": "false-share", "client-1 unmask": "silent"}, "", "bad-share"),
        ({"client-0 sum": "withdraw"}, "", "unjustified-withdrawal"),
        ({"client-0 roster": "lost"}, "", "transfer-failed"),
        ({"client-0 sum": "late"}, "", "absent-with-record"),
        ({"client-0 key": "other-epochs"}, "", "other-hyperparameters"),
        ({"client-0 unmask": "late"}, "", ""),
        ({"client-0 key": "few-samples"}, "", ""),
        ({"client-0 roster": [None, "retrain"], "client-1 sum": "silent"}, "", ""),
    ],
    ids=str,
)
def test_a_client_answers_only_for_what_it_signed(new_task, acts, proofs, suspicions):
    report = fedwitness.audit(new_task(acts).play().folder)
    expected = [("proof", code) for code in proofs.split()] + [("suspicion", code) for code in suspicions.split()]
    assert [(f.node_id, f.kind, f.code) for f in report.findings] == [("client-0", *one) for one in expected]
    assert not report.unchecked


def test_a_client_that_keeps_leaving_is_suspected_as_absent(new_task):
    acts = {
        "client-0 roster": "silent",
        "client-0 sum": "silent",
        "client-0 unmask": "silent",
        "client-1 sum": "silent",
    }
    task = new_task(acts, rounds=3).play()
    assert found(task, "suspicion") == {("client-0", "often-absent")} and ("client-1", "absent") in found(task, "note")


def test_rounding_justifies_a_withdrawal_only_if_it_is_coarse(new_task, monkeypatch):
    def refuse(layout, mine, own, roster):
        raise TooCoarse

    terms = {"min_clients": 2, "groups": 1, "clip": 512.0, "max_norm": None, "max_attempts": 3}
    task = new_task(task={"secure": terms})
    task.samples = {"client-0": 90, "client-1": 10, "client-2": 10, "client-3": 10}
    monkeypatch.setattr(Layout, "quantise", refuse)
    assert found(task.play(), "suspicion") == {("client-0", "unjustified-withdrawal")}


def test_junk_blames_nobody(new_task):
    task = new_task({"client-0 roster": "junk"}, groups=2).play()
    report = fedwitness.audit(task.folder)
    assert (report.verdict, report.findings, task.opening["included"]) == ("valid", [], ["client-1", "client-3"])
    assert (None, "impossible-sum") in found(task, "note")


@pytest.mark.parametrize("acts", [{"client-0 sum": "false-tag"}, {"client-0 roster": "wrong-shape"}], ids=str)
def test_a_dispute_needs_the_vectors(new_task, acts):
    delete(task := new_task(acts).play(), records.Masked)
    assert (found(task), found(task, "unchecked")) == (set(), {(None, "vector-missing")})


def test_only_the_vectors_show_a_false_sum_that_a_client_covers(new_task):
    task = new_task({"server sum": "alter", "client-0 sum": "cover"}).play()
    assert found(task) == {("server", "wrong-sum"), ("client-0", "wrong-tag")}
    delete(task, records.Masked)
    assert fedwitness.audit(task.folder).verdict == "valid"


def test_pruned_rounds_give_one_entry_and_their_records_are_still_checked(new_task):
    acts = {"client-0 sum": "false-tag", "client-1 unmask": "false-seed"}
    task = new_task(acts, rounds=3, task={"keep_models": 1}).play()
    delete(task, records.Masked | records.SumRequest, [1, 2])
    assert (found(task), found(task, "unchecked")) == ({("client-1", "wrong-seed")}, {(None, "pruned")})


def test_a_model_too_large_for_any_vector_does_not_stop_the_audit(ledger, consortium, tmp_path, monkeypatch):
    task = SecureTask(ledger, consortium, tmp_path, Schedule())

    def declare_a_huge_model(**fields):
        tiny = task.task_fields(**fields)
        SecureTask.create(task, **tiny | {"model": tiny["model"] | {"tensors": [TENSORS[0] | {"shape": [2**32] * 2}]}})
        task.task = records.Task.model_validate(tiny)

    monkeypatch.setattr(task, "create", declare_a_huge_model)
    assert {("server", "unusable-global-model"), ("server", "wrong-sum")} <= found(task.begin().play())


def test_a_model_with_nothing_to_train_does_not_stop_the_audit(history, tmp_path):
    spec = history.task_fields()["model"] | {"tensors": [tensor | {"buffer": True} for tensor in TENSORS]}
    history.start(model(0), model=spec).play_to_the_end()
    assert {finding.code for finding in fedwitness.audit(tmp_path).unchecked} == {"aggregate"}
