import hashlib
import os
import pty
import re
import select
import shutil
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import fedwitness
from fedwitness.debugger.stops import Condition
from fedwitness.fl_nodes.events import RoundScored
from fedwitness.ledger_gateway.embedded.blocks import ChainVerifier
from tests.support.history import sql
from tests.support.long_run import LongRun
from tests.support.running import COMMAND, ROOT, cli, read_json, read_metrics, wait_until, write


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return fedwitness.run("faulty-client", tmp_path_factory.mktemp("debugger") / "runs" / "faulty")


def test_the_documented_walkthrough(faulty, tmp_path):
    page = (ROOT / "docs/debugging.md").read_text()
    transcript = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
    script = write(tmp_path / "script", "\n".join(re.findall(r"^\(fedwitness\) (.*)", transcript, re.MULTILINE)))
    said = cli("debug", "runs/faulty", "--script", script, cwd=faulty.folder.parents[1]).stdout
    for line in "Stopped at breakpoint 1: if accuracy falls 0.02", "round 6: client-3", "Verdict: valid":
        assert line in said and line in transcript

    repair = read_json(faulty.folder.with_name("faulty-repair-1") / "summary.json")
    clean = fedwitness.run("faulty-client", tmp_path / "clean", {"attacks": [], "report": False})
    assert (repair["parent"]["round_id"], repair["parent"]["barred"]) == (6, ["client-3"])
    assert abs(repair["accuracy"] - clean.accuracy) <= 0.01 < clean.accuracy - faulty.accuracy


def test_a_round_has_the_same_accused_in_whatever_order_rounds_are_visited(faulty):
    accused = {found.round_id: found.accused for found in fedwitness.localize(faulty)}
    with fedwitness.debug(faulty) as debugger:
        assert all(debugger.goto(number).accused == accused[number] for number in (7, 2, 6, 6, 10, 1))
    assert accused[6] and not accused[2]


def test_a_stop_shows_the_witnesses_and_verifies_no_block_again(run, monkeypatch):
    result = run(attacks=[{"name": "drop", "clients": ["client-1"], "from_round": 2, "reset": True}], report=False)
    said = cli("debug", result.folder, "-c", "goto 2").stdout
    assert "witnesses of client-1's file: client-" in said and "[link-failed]" in said
    with fedwitness.debug(result) as debugger:
        monkeypatch.delattr(ChainVerifier, "verify")
        assert debugger.goto(1).witnesses == {}
        assert debugger.goto(2).witnesses == {"client-1": {"client-0": "served", "client-2": "served"}}
        assert "link-failed" in [finding.code for finding in debugger.here.findings]


def test_moves_and_breakpoints(faulty):
    with fedwitness.debug(faulty) as debugger:
        assert [debugger.next().round_id, debugger.next().round_id, debugger.back().round_id] == [1, 2, 1]
        assert [debugger.step_in().client, debugger.next().client] == ["client-0", "client-1"]
        assert (debugger.back().client, debugger.step_out().client) == ("client-0", None)
        debugger.break_at(round=3, client="client-2")
        debugger.break_at(condition="accused > 0")
        debugger.break_at(condition=lambda stop: stop.round_id == 4)
        stops = [debugger.cont() for _ in range(3)]
        assert [(s.round_id, s.client, s.breakpoint.number) for s in stops] == [
            (3, "client-2", 1),
            (4, None, 3),
            (6, None, 2),
        ]
        assert stops[2].metrics["accuracy"] == faulty.metrics[5]["accuracy"]
        assert stops[2].hyperparameters["learning_rate"] == 0.05 and stops[2].excluded == {}
        assert {finding.node_id for finding in stops[2].findings} == {"client-3"} and stops[1].findings == []
        debugger.clear()
        assert debugger.cont() is None and debugger.stop.round_id == len(faulty.metrics)
        with pytest.raises(fedwitness.InputError, match="last round"):
            debugger.next()


def test_any_subset_is_aggregated_and_scored_as_the_server_would(faulty, run):
    with fedwitness.debug(faulty) as debugger:
        stop = debugger.goto(6)
        whole = debugger.evaluate()
        assert (whole["sha256"], whole["accuracy"]) == (stop.closing["sha256"], stop.metrics["accuracy"])
        assert debugger.evaluate(without=["client-3"])["accuracy"] > whole["accuracy"] + 0.02
        debugger.step_in("client-1")
        assert debugger.evaluate() == debugger.evaluate(["client-1", "client-0"], mean=True)
        base, own = (
            load_file(faulty.folder / "nodes/server/models" / record["weights_file"])
            for record in (stop.opening, stop.records["client-2"])
        )
        alone = {name: (base[name].astype(np.float64) + (own[name] - base[name])).astype(np.float32) for name in base}
        assert debugger.evaluate(["client-2"])["sha256"] == hashlib.sha256(save(alone)).hexdigest()
    remembering = run(rounds=3, server={"aggregator": "centered-clipping"}, defenses=["adaptive-clip"], report=False)
    with fedwitness.debug(remembering) as debugger:
        for number in 3, 3, 1, 2:
            assert debugger.goto(number).closing["sha256"] == debugger.evaluate()["sha256"]


def test_a_fall_is_measured_from_the_last_round_that_was_scored(run):
    attacks = [{"name": "sign-flip", "clients": 2, "factor": 4, "from_round": 3}]
    with fedwitness.debug(run(rounds=4, server={"evaluate_every": 2}, attacks=attacks, report=False)) as debugger:
        debugger.break_at(condition="accuracy falls by 0.1")
        assert debugger.cont().round_id == 4


@pytest.mark.parametrize("text", ["", "accuracy", "accuracy <", "loss > nan", "accuracy falls 2%", "__import__('os')"])
def test_a_condition_that_cannot_be_read(text):
    with pytest.raises(fedwitness.InputError, match="cannot read the condition"):
        Condition.parse(text)


def test_a_script_as_people_save_it_and_one_that_is_wrong(faulty, tmp_path):
    clean = cli("debug", faulty.folder, "-c", "break round 2", "-c", "c", "-c", "ls").stdout
    (script := tmp_path / "script").write_bytes(b"\xef\xbb\xbf# a comment\r\n\r\n  break round 2\r\nc  # go\r\nls")
    assert cli("debug", faulty.folder, "--script", script).stdout == clean.replace(") c\n", ") c  # go\n")
    write(script, "next\nbreak if acuracy < 0.5\nnext\n")
    done = cli("debug", faulty.folder, "--script", script, code=2)
    assert "line 2: a round has no figure 'acuracy'. Did you mean 'accuracy'?" in done.stderr
    assert "round 2" not in done.stdout


def test_the_prompt_completes_remembers_and_survives_an_error(faulty, tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NO_COLOR": "1", "TERM": "vt100"}
    shell = subprocess.Popen(
        [*COMMAND, "debug", faulty.folder], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    )

    def answer_to(typed, awaited):
        os.write(ours, typed)
        heard = b""
        while awaited not in heard or b"(fedwitness) " not in heard.rpartition(awaited)[2]:
            assert select.select([ours], [], [], 60)[0], heard
            heard += os.read(ours, 4096)

    try:
        answer_to(b"", b"Type help")
        answer_to(b"nxt\n", b"Did you mean 'next'?")
        answer_to(b"nex\t\n", b"round 1/")
        answer_to(b"\n", b"round 2/")
        answer_to(b"\x1b[A\n", b"round 3/")
        answer_to(b"step o\t\n", b"round 3/")
        answer_to(b"help restart\n", b"--once")
        os.write(ours, b"\x04")
        assert shell.wait(60) == 0
    finally:
        shell.kill()
        os.close(ours), os.close(theirs)
    assert "help restart" in next(tmp_path.rglob("debug-history")).read_text()


def test_public_files_are_enough_to_step_and_damage_is_not_shown_as_history(faulty, tmp_path):
    for part in "ledger", "nodes":
        shutil.copytree(faulty.folder / part, tmp_path / part)
    with fedwitness.debug(tmp_path) as debugger:
        debugger.break_at(condition="reported_training_loss rises 0.1")
        assert debugger.cont().round_id == 6 and debugger.localize().accused == ["client-3"]
        with pytest.raises(fedwitness.InputError, match="--scenario"):
            debugger.evaluate()
    sql(tmp_path, "DELETE FROM blocks WHERE number = 9")
    with pytest.raises(fedwitness.DamagedLedger, match="block 9"):
        fedwitness.debug(tmp_path)


def test_a_live_run_goes_on_pauses_and_is_restarted(tmp_path):
    live = LongRun(tmp_path / "live", "clients.count=3", "report=false")

    class Enough(Exception):
        pass

    def until_a_round(event):
        if isinstance(event, RoundScored) and event.round == 3:
            raise Enough

    try:
        wait_until((live.folder / "scenario.yaml").exists)
        with fedwitness.debug(live.folder) as debugger:
            debugger.break_at(round=2)
            assert debugger.cont().round_id == 2
            seen = debugger.refresh()
            wait_until(lambda: debugger.refresh() > seen + 2)

            debugger.pause()
            # The round that it holds has all its answers and still does not close.
            wait_until(lambda: debugger.refresh() and len(debugger.timeline.rounds[-1].models) == 3)
            time.sleep(0.5)
            held = debugger.refresh()
            time.sleep(1)
            assert debugger.refresh() == held
            assert debugger.resume().round_id >= held
            wait_until(lambda: debugger.refresh() > held)

            debugger.pause()
            debugger.goto(2)
            debugger.remove("client-1")
            with pytest.raises(fedwitness.InputError):
                debugger.restart(out=live.folder)
            assert live.runner.poll() is None
            with pytest.raises(Enough):
                debugger.restart(out=tmp_path / "repair", watch=until_a_round)
        assert live.runner.wait(60) == 1 and "to restart round 2" in live.log.read_text()
    finally:
        live.end()
    assert read_json(live.folder / "summary.json")["status"] == "interrupted"
    assert [row["included"] for row in read_metrics(tmp_path / "repair")[:3]] == ["3", "2", "2"]
    report = fedwitness.audit(tmp_path / "repair", live.folder / "checkpoint.json")
    assert (report.verdict, report.tasks) == ("valid", ["task-1", "task-2"])


def test_a_pause_ends_with_a_debugger_that_is_killed(tmp_path):
    live = LongRun(tmp_path / "live")
    try:
        live.reach_round(1)
        with subprocess.Popen([*COMMAND, "debug", live.folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
            shell.stdin.write(b"pause\n")
            shell.stdin.flush()
            assert [shell.stdout.readline() for _ in range(2)][1] == b"Paused.\n"
            shell.kill()
        live.reach_round(len(read_metrics(live.folder)) + 5)
    finally:
        live.end()


@pytest.mark.parametrize("name", ["embedded-1", "fabric-1"])
def test_a_ledger_of_the_first_release_opens(name, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / name)
    with fedwitness.debug(folder) as debugger:
        assert debugger.resume().closing == fedwitness.ledger(folder)[-1]
    assert len(fedwitness.localize(folder)) == debugger.rounds
    assert "Verdict: valid" in fedwitness.report(folder).read_text()
