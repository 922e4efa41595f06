"""The evidence of a task with secure aggregation."""

import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.client import Participant, Refused
from fedwitness.fl_nodes.algorithms.secure.server import Coordinator
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.in_process import play


def signed(run, kind):
    return [entry.record for entry in Timeline.read(RunFolder(run)).entries if isinstance(entry.record, kind)]


def digests(found):
    return {record.sha256 for record in found}


def vectors_in(evidence, run):
    held = {path.stem for path in evidence.folder.rglob("*.safetensors")}
    always = digests(signed(run, records.GlobalModel | records.SumRequest))
    assert always <= held
    return held - always


def test_it_holds_the_global_models_and_the_sums_and_audits_as_valid(tmp_path):
    run = tmp_path / "run"
    play(run, lambda caller, holder, _: holder == "client-2", secure_aggregation=True, rounds=2)
    default = fedwitness.evidence(run, tmp_path / "a")
    assert vectors_in(default, run) == set()  # A transfer that failed is no dispute.
    assert (default.manifest.notices, default.manifest.missing) == ([], [])
    whole = fedwitness.evidence(run, tmp_path / "b", with_local_models=True)
    assert vectors_in(whole, run) == digests(signed(run, records.Masked)) and not whole.manifest.notices
    for folder in default, whole:
        report = fedwitness.audit(folder)
        assert (report.verdict, report.checked["rounds"]) == ("valid", 2)
        assert report.findings == fedwitness.audit(run).findings


def false_tag(monkeypatch):
    confirm = Participant._confirm

    def lie(self, step, request, points):
        reply = confirm(self, step, request, points)
        is_liar = (self.node_id, request.round_id) == ("client-1", 2)
        return reply.model_copy(update={"tag": "00" * 64}) if is_liar else reply

    monkeypatch.setattr(Participant, "_confirm", lie)


def false_sum(monkeypatch):
    add_up = Coordinator.add_up
    monkeypatch.setattr(Coordinator, "add_up", lambda self, vectors: add_up(self, vectors) + (self.round_id == 2))


def false_sum_that_one_does_not_confirm(monkeypatch):
    confirm = Participant._confirm

    def refuse(self, step, request, points):
        if (self.node_id, request.round_id) == ("client-1", 2):
            raise Refused("restarted", "it was restarted")
        return confirm(self, step, request, points)

    def only_at_first(self, vectors):
        return add_up(self, vectors) + (self.round_id == 2 and len(vectors) == 3)

    add_up = Coordinator.add_up
    monkeypatch.setattr(Coordinator, "add_up", only_at_first)
    monkeypatch.setattr(Participant, "_confirm", refuse)


def false_exclusion(monkeypatch):
    faults = Coordinator.faults

    def lie(self, steps, in_transfers):
        is_due = (self.round_id, len(steps)) == (2, 1)
        return faults(self, steps, {"client-1": "wrong-shape"} if is_due else in_transfers)

    monkeypatch.setattr(Coordinator, "faults", lie)


@pytest.mark.parametrize(
    ("cheat", "blamed"),
    [
        (false_tag, "client-1"),
        (false_sum, "server"),
        (false_sum_that_one_does_not_confirm, "server"),
        (false_exclusion, "server"),
    ],
)
def test_the_vectors_of_a_disputed_attempt_are_held_and_prove_who_cheated(tmp_path, monkeypatch, cheat, blamed):
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        cheat(patch)
        play(run, secure_aggregation=True, rounds=2)
    written = fedwitness.evidence(run, tmp_path / "evidence")
    first_attempt = [vector for vector in signed(run, records.Masked) if (vector.round_id, vector.step) == (2, 1)]
    assert len(first_attempt) == 3 and vectors_in(written, run) == digests(first_attempt)
    report = fedwitness.audit(written)
    assert {finding.node_id for finding in report.findings if finding.kind == "proof"} == {blamed}
    assert report.unchecked == []


def test_groups_are_said_to_show_more_and_the_servers_model_is_held_for_the_replay(tmp_path):
    keys = {"clients": {"count": 6}, "server": {"aggregator": "fltrust"}, "secure_aggregation": {"groups": 3}}
    play(tmp_path / "run", rounds=1, **keys)
    written = fedwitness.evidence(tmp_path / "run", tmp_path / "evidence")
    kinds = sorted(file.kind for file in written.manifest.files)
    assert kinds == [*["global-model"] * 2, "server-model", *["sum"] * 3]
    sums, samples = written.manifest.notices
    assert "the mean of one group" in sums and "its own samples" in samples
    assert fedwitness.audit(written).verdict == "valid"
