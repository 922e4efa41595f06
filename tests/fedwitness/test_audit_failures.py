"""A failure of the audit itself is never a proof, and never exits with 1 or 0."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fedwitness
from tests.support.fabric import editing_block
from tests.support.history import sql
from tests.support.running import COMMAND, ROOT, cli, wait_until, write

STORED = ROOT / "tests/fixtures/embedded-1"
MOODY = """
    import os, pathlib, signal, sys, time
    import fedwitness

    class Moody(fedwitness.Aggregator):
        def __call__(self, updates, weights, context):
            exec(os.environ.get("MOOD", ""))
            return updates.mean(axis=0)
"""


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    """The arguments that audit an honest run under a rule that executes $MOOD."""
    rule = f"{write(tmp_path_factory.mktemp('rule') / 'moody.py', MOODY)}:Moody"
    scenario = {"rounds": 1, "data": {"samples_per_client": 64}, "server": {"aggregator": rule}, "report": False}
    return "audit", fedwitness.run(scenario, tmp_path_factory.mktemp("run")).folder, "--rule", rule


def after(prelude, *arguments):
    """The real command, in a Python that has run `prelude` first."""
    program = f"{prelude}\nfrom fedwitness.__main__ import main\nmain()"
    return subprocess.run([sys.executable, "-c", program, "audit", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("mood", "said"),
    [
        ("sys.exit(1)", "SystemExit"),
        ("raise BaseException('no')", "BaseException in <string>, line 1: no"),
        ("os._exit(1)", "its process ended with code 1"),
        ("os._exit(0)", "its process ended with code 0"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "its process was killed by signal 9"),
    ],
)
def test_a_rule_that_ends_the_audit_makes_it_incomplete(moody, monkeypatch, mood, said):
    monkeypatch.setenv("MOOD", mood)
    done = cli(*moody, code=3)
    assert said in done.stdout + done.stderr


def test_sigterm_ends_the_audit_and_its_process(moody, monkeypatch, tmp_path):
    monkeypatch.setenv("MOOD", f"open({str(tmp_path)!r} + f'/{{os.getpid()}}', 'w'); time.sleep(600)")
    with subprocess.Popen([*COMMAND, *moody]) as process:
        (mark,) = wait_until(lambda: list(tmp_path.iterdir()))
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(mark.name), 0)


@pytest.mark.parametrize(
    ("function", "error", "said"),
    [
        ("fedwitness.auditing.checks.aggregation.read_file", MemoryError(), "It ran out of memory"),
        ("fedwitness.auditing.checks.aggregation.read_file", OSError(5, "Input/output error"), "Input/output error"),
        ("fedwitness.ledger_gateway.embedded.blocks.open_envelope", RecursionError(), "RecursionError"),
    ],
)
def test_a_failure_while_reading_is_not_taken_for_damage(monkeypatch, function, error, said):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(function, fail)
    report = fedwitness.audit(STORED)
    assert (report.verdict, [finding.code for finding in report.unchecked]) == ("incomplete", ["audit-failed"])
    assert said in report.unchecked[0].message


@pytest.mark.parametrize("module", ["typer", "safetensors"])
def test_a_broken_import(module):
    done = after(f"import sys; sys.modules[{module!r}] = None", STORED)
    assert done.returncode == 3 and module in done.stderr and "Traceback" not in done.stderr


def test_a_full_scratch_disk():
    prelude = """
import sqlite3
from fedwitness.ledger_gateway.world_state import KeyValues
start = KeyValues.__init__
KeyValues.__init__ = lambda self: (start(self), self._db.execute("PRAGMA max_page_count=3")) and None
"""
    done = after(prelude, STORED, "--json")
    assert done.returncode == 3 and "disk is full" in json.loads(done.stdout)["unchecked"][0]["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("megabytes", [40, 80, 120, 160, 200])
def test_too_little_memory(megabytes):
    # By the shell, since a fork of this process may abort once gRPC has run in it.
    limited = ["sh", "-c", f'ulimit -v {megabytes * 1024}; exec "$@"', "sh", *COMMAND]
    done = subprocess.run([*limited, "audit", STORED], capture_output=True, text=True, timeout=120)
    assert done.returncode == (0 if "Verdict: valid" in done.stdout else 3), done.stderr


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it needs Linux's /proc")
def test_a_block_that_does_not_fit_in_memory_is_not_taken_for_damage(tmp_path):
    """Protobuf says of such a block what it says of a damaged one. Nobody signs a block's metadata."""
    folder = shutil.copytree(ROOT / "tests/fixtures/fabric-1", tmp_path / "run")
    with editing_block(folder, 20) as block:
        block.metadata.metadata.append(bytes(100 * 2**20))
    prelude = """
import resource, sys, fedwitness
assert fedwitness.audit(sys.argv[2]).verdict == "valid"
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 150 * 2**20,) * 2)
"""
    done = after(prelude, folder)
    assert done.returncode == 3 and "It ran out of memory" in done.stdout, done.stdout + done.stderr


def test_an_error_of_the_disk_under_the_ledger_is_not_taken_for_damage(tmp_path):
    """SQLite gets an I/O error as it looks into the journal."""
    folder = shutil.copytree(STORED, tmp_path / "run")
    (folder / "ledger/ledger.sqlite-journal").mkdir()
    with pytest.raises(fedwitness.InputError, match=r"cannot read .*disk I/O error"):
        fedwitness.audit(folder)


@pytest.mark.parametrize(("is_damaged", "code"), [(False, 3), (True, 1)])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_exits_1_only_with_a_proof(tmp_path, is_damaged, code, form):
    folder = shutil.copytree(STORED, tmp_path / "run")
    if is_damaged:
        sql(folder, "DELETE FROM blocks WHERE number = 8")
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        assert subprocess.run([*COMMAND, "audit", folder, *form], stdout=closed).returncode == code


def test_a_selector_that_fails_once_in_the_audit_frames_no_server(run, tmp_path, monkeypatch):
    code = """
        import os

        class ByTurns:
            turn = 0

            def __call__(self, clients, size, context):
                if os.environ.get("FAIL_IN") == str(context.round_id):
                    raise MemoryError
                self.turn += 1
                return [clients[self.turn % len(clients)]]
    """
    rule = f"{write(tmp_path / 'turns.py', code)}:ByTurns"
    result = run(rounds=3, clients={"count": 3, "per_round": 1}, server={"selector": rule}, report=False)
    monkeypatch.setenv("FAIL_IN", "2")
    assert fedwitness.audit(result, rules=[rule]).verdict == "incomplete"
