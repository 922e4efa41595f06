"""What the summary, the terminal, the report and the debugger say of a secure run."""

import csv

import numpy as np
import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.experiment.recorder import Recorder
from fedwitness.fl_nodes import events
from fedwitness.fl_nodes.algorithms.secure.client import Participant, Refused
from fedwitness.fl_nodes.nodes.runtime import ServerRuntime
from fedwitness.fl_nodes.nodes.secure_client import Masking
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from fedwitness.scenarios.loading import load_plan
from fedwitness.simulation.disk import estimate
from fedwitness.simulation.run_result import RunResult
from fedwitness.sweeps.sweep import _labelled
from fedwitness.terminal import reports
from fedwitness.terminal.debug_shell import Shell
from fedwitness.terminal.live import Narrator, RunDisplay
from tests.support.browser import page as page
from tests.support.in_process import TINY, play
from tests.support.running import first_scenario

# The even clients are group-0, and the odd ones group-1.
KEYS = {"rounds": 4, "clients": {"count": 6}, "secure_aggregation": {"groups": 2}}
SILENT = {(2, "client-0", "sum"), (2, "client-1", "unmask"), (2, "client-1", "recover"), (4, "client-1", "roster")}
TOO_COARSE = {(3, f"client-{n}") for n in range(4)}


def recorded(played):
    recorder = Recorder(RunFolder(played.folder), played.scenario)
    recorder.catch_up(played.events)
    return RunResult(played.folder, recorder.write_summary("completed", 1.0, anchor=None), recorder.metrics, None)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Round 2 has a second attempt and a recovered seed, round 3 opens no sum, and round 4 has a dropout."""
    reply, mask, away = Masking.reply, Participant._mask, set()

    def reply_unless_silent(self, steps, keys):
        request, client = steps[-1].request.record, self.node.node_id
        if (request.round_id, client, request.phase) not in SILENT:
            return reply(self, steps, keys)
        away.add(client)
        return None

    def mask_unless_too_coarse(self, step, keys):
        if (step.request.record.round_id, self.node_id) in TOO_COARSE:
            raise Refused("too-coarse", "rounding would leave little of its update")
        return mask(self, step, keys)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Masking, "reply", reply_unless_silent)
        patch.setattr(Participant, "_mask", mask_unless_too_coarse)
        patch.setattr(ServerRuntime, "is_worth_awaiting", lambda _, client: client not in away)
        patch.setattr(ServerRuntime, "before_opening", lambda *_: away.clear())
        return play(tmp_path_factory.mktemp("secure"), **KEYS)


@pytest.fixture(scope="module")
def result(played):
    return recorded(played)


def test_the_summary_has_the_terms_and_says_what_was_lost(result, capsys):
    assert result.summary["secure_aggregation"] == {
        "min_clients": 2,
        "groups": 2,
        "clip": 8,
        "max_norm": None,
        "max_attempts": 3,
        "sums_opened": 6,
        "rounds_without_sum": [3],
        "rounding_error": 3 * 8 / 2**31,
        "clipped_values": 0,
    }
    timeouts, coarse, skipped, lost = result.summary["warnings"]
    assert "client-0 in round 2 (dropped-out), client-1 in round 4 (dropped-out)" in timeouts
    assert "client-3 in round 3" in coarse and "Lower secure_aggregation.clip" in coarse
    assert "no sum could be opened: 3 (4 withdrew, 2 too-few-to-sum)" in skipped
    assert "too-few-to-sum: 2 in round 3" in lost
    reports.print_result(result)
    assert "2 groups, sums of at least 2 clients, clip 8. Rounding error: at most 1.2e-08" in capsys.readouterr().out


def test_a_round_that_runs_again_counts_once(played, tmp_path):
    clipped = events.UpdateClipped(node_id="client-0", round_id=4, values=7)
    *earlier, last = (event for event in played.events if isinstance(event, events.RoundScored | events.TaskCreated))
    recorder = Recorder(RunFolder(tmp_path), played.scenario)
    once, twice = (events.CostMeasured(round_id=4, bytes_upload=10, masked_sha256=digest) for digest in "ab")
    download = events.CostMeasured(round_id=4, bytes_download=5)
    recorder.catch_up([*earlier, download, clipped, once, twice, events.Resumed(round_id=4), clipped, twice, last])
    summary = recorder.write_summary("completed", 1.0)
    assert summary["secure_aggregation"]["clipped_values"] == 7
    assert (summary["costs"]["bytes_download"], summary["costs"]["bytes_upload"]) == (5, 20)


def test_a_filter_of_groups_has_the_honest_members_as_false_positives(tmp_path):
    attacks = [{"name": "scale", "clients": ["client-0"], "factor": 20}]
    keys = KEYS | {"rounds": 1, "attacks": attacks, "secure_aggregation": {"groups": 2, "max_norm": 1}}
    (row,) = recorded(play(tmp_path, **keys)).metrics
    assert (row["max-norm_true_positive_rate"], row["max-norm_false_positive_rate"]) == (1, 2 / 5)


def test_the_rounding_error_is_a_bound_and_clipping_is_told(tmp_path):
    def first_round(name, **secure):
        return recorded(play(tmp_path / name, rounds=1, secure_aggregation=secure or False))

    plain, coarse = first_round("plain"), first_round("coarse", clip=2**16)
    assert plain.summary["secure_aggregation"] is None
    exact, rounded, start = fedwitness.load_model(plain), fedwitness.load_model(coarse), fedwitness.load_model(plain, 0)
    error = max(np.abs(exact[name] - rounded[name]).max() for name in exact)
    assert 0.8 < error / coarse.summary["secure_aggregation"]["rounding_error"] <= 1.001

    clipped = first_round("clipped", clip=max(float(np.abs(exact[name] - start[name]).max()) for name in exact))
    assert (count := clipped.summary["secure_aggregation"]["clipped_values"]) > 0
    assert f"clipped {count:,} of" in clipped.summary["warnings"][0]
    declined, skipped = first_round("declined", clip=1e-5).summary["warnings"]
    assert "out-of-range" in declined and "secure_aggregation.clip is 1e-05. Raise that" in declined
    assert "no sum could be opened: 1 (3 declined)" in skipped


def test_the_live_displays_give_each_clients_own_reason(played, capsys):
    for display in RunDisplay(), Narrator(played.scenario):
        with display:
            for event in played.events:
                display(event)
    steps, rounds = capsys.readouterr()
    assert "excluded 4 too-coarse, 2 too-few-to-sum  model unchanged" in rounds
    assert "group-1 recover: asks for the shares" in steps and "group-0: unmasks the sum of 2 updates" in steps


def test_the_ledger_lists_phases_only_when_asked(played, capsys):
    assert {record["role"] for record in fedwitness.ledger(played.folder)} == {"global"}
    reports.print_records(fedwitness.ledger(played.folder, node="client-2"), played.folder)
    assert "--phases lists their keys" in capsys.readouterr().out
    found = fedwitness.ledger(played.folder, 2, "client-2", phases=True)
    assert [r.get("phase", r["role"]) for r in found] == ["key", "masked", "confirm", "masked", "confirm", "open"]
    reports.print_records(fedwitness.ledger(played.folder, 2, "server", phases=True), played.folder, phases=True)
    assert "group-0, step 3: client-2, client-4; without client-0 (dropped-out)" in capsys.readouterr().out


def test_the_report_of_the_run_and_of_its_evidence(page, result, tmp_path):
    fedwitness.evidence(result, tmp_path / "evidence")
    head = page.open(fedwitness.report(result, export=tmp_path)).head()
    assert head["updates included"] == "16" and head["Rounding error"].startswith("at most 1.2e-08")
    said = "Left out: the server says that it fell silent during the secure sum (dropped-out: no reply to sum)"
    assert page.point_at(2, "client-0").startswith(f"client-0 of group-0, round 2: {said}")
    assert "too little of its update (withdrew: too-coarse)" in page.point_at(3, "client-1")
    assert [row[2:7] for row in page.go("#/sums").rows("#sums")[2:5]] == [
        ["3", "2", "2", "roster 3/3, sum 2/3, roster 2/2, sum 2/2, unmask 2/2", "sum of 2"],
        ["3", "3", "1", "roster 3/3, sum 3/3, unmask 2/3, recover 2/3", "sum of 3"],
        ["3", "0", "1", "roster 1/3", "not opened: too-few-to-sum"],
    ]
    assert {row[0] for row in page.search("")} == {"Task", "Join", "Global model", "Finish"}
    assert "Masking key" in {row[0] for row in page.click("#phases").rows("#records")}
    masked, *_, last = fedwitness.ledger(result, 4, "client-2", phases=True)[1:]
    shown = page.search("round:4 group:group-0 node:client-2")
    assert (shown[0][5], shown[-1][3]) == (f"{masked['sha256'][:12]}…", str(last["block"]))

    page.open(fedwitness.report(tmp_path / "evidence"))
    assert page.head()["accuracy, as the server signed"] == f"{result.accuracy:.4f}"
    assert "was killed" not in page.one("main").text
    with (tmp_path / "traffic.csv").open() as file:
        links = list(csv.DictReader(file))
    for name in "bytes_download", "bytes_upload":
        assert sum(int(link[name]) for link in links) == result.summary["costs"][name]


def test_the_debugger_works_on_whole_groups(result, capsys):
    with fedwitness.debug(result, TINY | KEYS) as debugger:
        stop = debugger.goto(2)
        assert [group.summed for group in stop.groups] == [["client-2", "client-4"], [f"client-{n}" for n in (1, 3, 5)]]
        assert debugger.evaluate()["sha256"] == stop.closing["sha256"]
        alone = debugger.evaluate(["group-0"])
        assert alone["included"] == ["client-2", "client-4"] and alone["sha256"] != stop.closing["sha256"]
        assert debugger.evaluate(without=["group-1"]) == alone
        for refused, why in [
            (lambda: debugger.evaluate(without=["client-2"]), "give away their difference"),
            (lambda: debugger.evaluate(["client-2"]), "give away their difference"),
            (lambda: debugger.evaluate(["client-0"]), "in no open sum"),
            (lambda: debugger.remove("client-1"), "give away their difference"),
            (debugger.restart, "two sums whose difference"),
            (debugger.localize, "secure aggregation hides"),
            (lambda: debugger.break_at(condition="accused > 0"), "secure aggregation hides"),
            (lambda: fedwitness.localize(result), "secure aggregation hides"),
            (lambda: (debugger.goto(3), debugger.evaluate(["group-0"])), "no open sum in round 3"),
        ]:
            with pytest.raises(fedwitness.InputError, match=why):
                refused()
        Shell(debugger, None).play(enumerate(["goto 2", "ls", "remove group-1", "evaluate", "step in client-0"]))
    printed = capsys.readouterr().out
    assert "fedavg of 2 updates in group-0" in printed and "excluded (dropped-out: no reply to sum)" in printed


def test_evidence_without_local_models_is_refused_once(tmp_path):
    fedwitness.evidence(play(tmp_path / "run", rounds=1).folder, tmp_path / "evidence")
    with pytest.raises(fedwitness.InputError, match="--with-local-models"):
        fedwitness.localize(tmp_path / "evidence")


def test_the_disk_estimate_counts_the_vectors_and_the_sums(played):
    timeline = Timeline.read(RunFolder(played.folder))
    of_round = [signed.record for signed in timeline.entries if getattr(signed.record, "round_id", 0) == 1]
    written = sum(r.size for r in of_round if isinstance(r, records.GlobalModel | records.Masked | records.SumRequest))
    more, fewer = (estimate(played.scenario, timeline.task.model, None, done) for done in (1, 2))
    assert written < more - fewer < 1.1 * written


@pytest.mark.parametrize("given", [{}, {"secure_aggregation": True}, {"secure_aggregation": False}])
def test_one_of_its_settings_turns_it_on(given):
    scenario = first_scenario({"clients": {"count": 6}, **given}, {"secure_aggregation.groups": 3})
    assert scenario.secure_aggregation.groups == 3


def test_a_sweeps_run_that_is_labelled_false_stays_plain():
    sweep = {"secure_aggregation": [False, {}], "secure_aggregation.groups": [1, 2]}
    plan = load_plan({"clients": {"count": 4}, "sweep": sweep}, {"secure_aggregation.clip": 4})
    terms = [scenario.secure_aggregation for _, scenario in plan.runs]
    assert [t and (t.groups, t.clip) for t in terms] == [None, None, (1, 4), (2, 4)]
    assert _labelled(plan.axes, None)[0]["secure_aggregation"] == ["false", "true"]
