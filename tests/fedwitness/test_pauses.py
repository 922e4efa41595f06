"""A run whose processes all stand still for longer than its timeouts ends as if they had not."""

import json
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

import fedwitness
from tests.support import warm
from tests.support.packets import needs_packets
from tests.support.running import COMMAND, ROOT, SMALL, read_json, read_metrics, wait_until, write

TIMEOUT = 4
BASE = SMALL | {
    "rounds": 3,
    "workers": 2,
    "server": {"fetch_timeout": TIMEOUT, "round_timeout": 2 * TIMEOUT},
    "metrics": [f"{ROOT / 'tests/support/pausing.py'}:Nothing"],
}
IN_A_DOWNLOAD = ("fedwitness.fl_nodes.nodes.server", "Server.file_for", "")
IN_AN_UPLOAD = ("fedwitness.fl_nodes.nodes.client", "Client.file_for", "")
IN_TRAINING = ("fedwitness.fl_nodes.nodes.client", "Client.train", "round_id=2")
IN_THE_GATEWAY = ("fedwitness.ledger_gateway.embedded.ledger", "EmbeddedLedger.submit", "'round_id': 3")
IN_A_DELAY = ("fedwitness.attacks.campaign", "Campaign.report_act", "'delay'")


def run_with_pauses(scenario, folder, *traps):
    (pauses := folder.with_name("pauses")).mkdir()
    file = write(folder.with_suffix(".yaml"), json.dumps(scenario))
    environment = os.environ | {"PAUSE_AT": json.dumps(traps), "PAUSES": str(pauses)}
    runner = warm.popen([*COMMAND, "run", file, "--out", folder], env=environment)

    def stopped_launcher():
        for file in pauses.iterdir():
            with suppress(psutil.NoSuchProcess, ValueError):  # That launcher has ended, or its file is still empty.
                if (launcher := psutil.Process(int(file.read_text()))).status() == psutil.STATUS_STOPPED:
                    return launcher
        return None

    try:
        while (launcher := wait_until(lambda: runner.poll() is not None or stopped_launcher(), 300)) is not True:
            runner.send_signal(signal.SIGSTOP)
            time.sleep(2 * TIMEOUT + 1)
            os.killpg(launcher.pid, signal.SIGCONT)
            runner.send_signal(signal.SIGCONT)
    finally:
        runner.kill()
    assert (runner.wait(), len(list(pauses.iterdir()))) == (0, len(traps))
    return read_json(folder / "summary.json")


@pytest.mark.parametrize(
    ("interceptor", "traps"),
    [
        ("relay", [IN_A_DOWNLOAD, IN_AN_UPLOAD, IN_TRAINING, IN_THE_GATEWAY]),
        pytest.param("packets", [IN_AN_UPLOAD], marks=needs_packets),
    ],
)
def test_a_pause_at_any_moment_changes_nothing(tmp_path, run, interceptor, traps):
    summary = run_with_pauses(BASE | {"network": {"interceptor": interceptor}}, tmp_path / "paused", *traps)
    assert (summary["final_model"], summary["warnings"]) == (run(rounds=3).final_model, [])
    report = fedwitness.audit(tmp_path / "paused")
    assert (report.verdict, report.findings, report.notes) == ("valid", [], [])


def test_a_pause_neither_saves_nor_loses_a_model_that_an_attack_holds_up(tmp_path, run):
    slow = [
        {"name": "delay", "clients": ["client-0"], "seconds": 1, "to_round": 1},
        {"name": "delay", "clients": ["client-1"], "seconds": TIMEOUT + 2, "to_round": 1},
    ]
    summary = run_with_pauses(BASE | {"attacks": slow}, tmp_path / "paused", IN_A_DELAY)
    lost = run(rounds=3, attacks=[{"name": "drop", "reset": True, "clients": ["client-1"], "to_round": 1}])
    assert (summary["final_model"], summary["warnings"]) == (lost.final_model, [])
    assert [row["excluded"] for row in read_metrics(tmp_path / "paused")] == ["1", "0", "0"]
