"""How a run ends when it is stopped, and what it exposes while it lives."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

import fedwitness
from tests.support.long_run import LongRun, is_alive
from tests.support.running import read_json, read_metrics, wait_until, write

pytestmark = pytest.mark.cold


@pytest.fixture
def start(tmp_path):
    runs = []

    def start(*settings):
        runs.append(LongRun(tmp_path / "run", *settings))
        runs[0].reach_round(2)
        return runs[0]

    yield start
    runs[0].end()


def assert_auditable(folder):
    report = fedwitness.audit(folder, next(folder.glob("checkpoint.json"), None))
    assert (report.verdict, [note.code for note in report.notes]) == ("valid", ["unfinished"])
    assert report.checked["rounds"] >= 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_ends_every_process_and_leaves_a_ledger(start, number):
    run = start()
    os.killpg(run.runner.pid, number)  # As a terminal does.
    assert run.runner.wait(60) == 130
    assert not any(map(is_alive, run.processes))
    summary = read_json(run.folder / "summary.json")
    assert (summary["status"], summary["rounds"]) == ("interrupted", len(read_metrics(run.folder)))
    assert "Traceback" not in run.log.read_text() and not list(run.folder.rglob("*.part"))
    assert_auditable(run.folder)
    assert fedwitness.audit(run.folder).findings == []


def test_killing_the_command_ends_every_process(start):
    run = start()
    run.runner.kill()
    wait_until(lambda: not any(map(is_alive, run.processes)))
    assert_auditable(run.folder)


@pytest.mark.parametrize("role", ["launcher", "gateway", "relay", "server"])
def test_a_crash_of_any_process_but_a_worker_fails_the_run(start, role):
    run = start(*["attacks=[eavesdrop]"] * (role == "relay"))
    run.by_role[role].kill()
    assert run.runner.wait(60) == 1
    wait_until(lambda: not any(map(is_alive, run.processes)))
    assert read_json(run.folder / "summary.json")["status"] == "failed"
    assert "Error: " in run.log.read_text() and "Traceback" not in run.log.read_text()
    assert_auditable(run.folder)
    assert fedwitness.audit(run.folder).findings == []


def test_a_worker_that_exits_with_zero_still_fails_the_run(run, tmp_path):
    quits = "import os, fedwitness\nclass Quit(fedwitness.Attack):\n  def attack_data(self, *_): os._exit(0)"
    with pytest.raises(fedwitness.RunFailed, match="exited early"):
        run(attacks=[f"{write(tmp_path / 'quit.py', quits)}:Quit"])


def test_a_plug_ins_own_children_hide_no_crash_and_end_with_the_run(run, tmp_path):
    forks = f"""
        import os, pathlib, time, fedwitness

        class Fork(fedwitness.Attack):
            def attack_data(self, *_):
                if child := os.fork():
                    pathlib.Path({str(tmp_path / "child")!r}).write_text(str(child))
                    os.kill(os.getpid(), 9)
                time.sleep(600)
    """
    with pytest.raises(fedwitness.RunFailed, match="ended by signal 9"):
        run(attacks=[{"name": f"{write(tmp_path / 'fork.py', forks)}:Fork", "clients": ["client-0"]}])
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: not is_alive(psutil.Process(int((tmp_path / "child").read_text()))))


def test_all_sockets_are_on_loopback_and_only_tapped_links_cross_the_relay(start):
    run = start("attacks=[{name: eavesdrop, clients: [client-0], direction: both}]")
    sockets = {role: process.net_connections() for role, process in run.by_role.items()}
    ports = {role: s.laddr.port for role in sockets for s in sockets[role] if s.status == "LISTEN"}
    assert len(ports) == 5
    assert {end.ip for found in sockets.values() for s in found for end in (s.laddr, s.raddr) if end} == {"127.0.0.1"}
    for role, callees in {
        "server": ("gateway", "relay", "other worker"),
        "worker": ("gateway", "relay"),
        "other worker": ("gateway", "server"),
    }.items():
        called = {s.raddr.port for s in sockets[role] if s.raddr and s.laddr.port != ports[role]}
        assert called == {ports[callee] for callee in callees}


@pytest.mark.slow
def test_memory_and_open_files_stay_flat_over_hundreds_of_rounds(start, tmp_path):
    run = start()

    def usage(round_id):
        run.reach_round(round_id)
        everyone = [psutil.Process(run.runner.pid), *run.processes]
        return sum(p.memory_full_info().uss for p in everyone), sum(p.num_fds() for p in everyone)

    (early_memory, early_files), (late_memory, late_files) = usage(50), usage(300)
    # Keeping even one of each round's three models would add 100 MB.
    assert late_memory - early_memory < 40_000_000 and late_files - early_files < 20
    run.end()
    for path in run.folder.glob("nodes/*/models/*"):
        path.unlink()
