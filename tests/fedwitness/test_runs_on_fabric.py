"""Whole runs on real Fabric."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import fedwitness
from fedwitness.network.fabric.folder import NetworkFolder
from fedwitness.network.fabric.processes import stop_all
from tests.support.fabric import programs_or_skip, running_network
from tests.support.long_run import LongRun, is_alive
from tests.support.running import SMALL, cli, read_json, read_metrics, wait_until, write

GATE = """
    import pathlib, time, fedwitness

    class Gate(fedwitness.Attack):
        def attack_data(self, samples, context):
            folder = pathlib.Path(context.extra["folder"])
            (folder / f"reached-{context.round_id}").touch()
            while not (folder / f"go-{context.round_id}").exists():
                time.sleep(0.01)
            return samples
"""


def on(network):
    return {"name": "fabric", "network": network}


def test_two_runs_side_by_side_each_with_its_own_network_give_the_embedded_model(clean_run, tmp_path):
    programs_or_skip()
    sizes = [{"name": "fabric"}, {"name": "fabric", "organisations": 2, "orderers": 3}]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda n: fedwitness.run(SMALL | {"ledger": sizes[n]}, tmp_path / str(n)), range(2)))
    for result, size in zip(results, [(3, 1), (2, 3)], strict=True):
        network = NetworkFolder(result.folder / "private" / "fabric")
        assert (len(network.plan.organisations), len(network.plan.orderers)) == size and not network.is_up
        assert (result.final_model, result.audit.findings) == (clean_run.final_model, [])
        shutil.rmtree(result.folder / "private")
        report = fedwitness.audit(result.folder, result.folder / "checkpoint.json")
        assert (report.verdict, report.notes, report.checked["rounds"]) == ("valid", [], 2)


def test_tasks_share_a_channel_and_each_audit_is_of_its_own(fabric, run, clean_run):
    with ThreadPoolExecutor(2) as pool:
        cheating = pool.submit(run, ledger=on(fabric.path), attacks=[{"name": "replace-global", "from_round": 2}])
        honest = pool.submit(run, ledger=on(fabric.path)).result()
    assert (honest.final_model, honest.audit.verdict) == (clean_run.final_model, "valid")
    assert [(f.code, f.node_id) for f in cheating.result().audit.findings] == [("wrong-aggregate", "server")]

    shutil.rmtree(honest.folder / "ledger" / "blocks")
    live = cli("audit", honest.folder, "--network", fabric.path, "--checkpoint", honest.folder / "checkpoint.json")
    assert "Verdict: valid" in live.stdout and "anchored through" in live.stdout


def test_a_peer_tls_roots_an_msp_folder_and_two_names_are_enough(fabric, run, clean_run, tmp_path):
    shutil.copytree(fabric.path / "org2" / "gateway" / "msp", tmp_path / "msp")
    settings = f"""
        peers: {fabric.plan.organisations[1].peer_address}
        tls_roots: msp/tlscacerts/ca.pem
        msp: msp
        channel: fedwitness
        chaincode: fedwitness
    """
    result = run(ledger=on(write(tmp_path / "mine.yaml", settings)))
    assert (result.final_model, result.audit.verdict) == (clean_run.final_model, "valid")
    with pytest.raises(fedwitness.InputError, match="chaincode other"):
        run(ledger=on(write(tmp_path / "mine.yaml", settings.replace("chaincode: fedwitness", "chaincode: other"))))
    assert not (tmp_path / "run-1").exists()


def test_training_goes_on_through_restarts_a_new_organisation_and_a_dead_peer(run, tmp_path):
    gate = {
        "attacks": [f"{write(tmp_path / 'gate.py', GATE)}:Gate"],
        "extra": {"folder": tmp_path},
        "rounds": 5,
    }
    with running_network(tmp_path / "network") as network, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, ledger=on(network.folder.path), **gate)

        def during(round_id, *names, restart):
            wait_until(lambda: (tmp_path / f"reached-{round_id}").exists() or running.done(), 120)
            nodes = [network.node[name] for name in names]
            stop_all(nodes, graceful=False)
            (tmp_path / f"go-{round_id}").touch()
            if restart:  # Not before the clients have their models, and are trying to publish them.
                wait_until(
                    lambda: len(list(tmp_path.glob("run-0/nodes/client-*/models/*.safetensors"))) > 3 * (round_id - 1)
                )
                for node in nodes:
                    node.start(network.group)

        try:
            during(1, "orderer1", restart=True)
            during(2, "chaincode.org1", "chaincode.org2", "chaincode.org3", restart=True)
            during(3, "peer.org1", restart=False)
            wait_until(lambda: (tmp_path / "reached-4").exists() or running.done(), 120)
            cli("network", "up", "--dir", network.folder.path)
            cli("network", "add-org", "--dir", network.folder.path)
            during(4, "peer.org3", restart=False)
        finally:
            for round_id in range(1, 6):
                (tmp_path / f"go-{round_id}").touch()
        result = running.result()
    assert (result.final_model, result.audit.verdict) == (run(rounds=5).final_model, "valid")
    assert [row["included"] for row in read_metrics(result.folder)] == ["3"] * 5


@pytest.mark.parametrize("ending", ["ctrl-c", "command-killed", "gateway-killed"])
def test_a_runs_network_ends_with_it_and_leaves_a_ledger(tmp_path, ending):
    programs_or_skip()
    run = LongRun(tmp_path / "run", "ledger=fabric")
    try:
        run.reach_round(3)
        everyone = psutil.Process(run.runner.pid).children(recursive=True)
        listening = {s.laddr.ip for process in everyone for s in process.net_connections() if s.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"} and len(everyone) == 13
        if ending == "ctrl-c":
            os.killpg(run.runner.pid, signal.SIGINT)
        else:
            (run.runner if ending == "command-killed" else run.by_role["gateway"]).kill()
        assert run.runner.wait(60) == {"ctrl-c": 130, "command-killed": -9, "gateway-killed": 1}[ending]
        wait_until(lambda: not any(map(is_alive, everyone)))
    finally:
        run.end()
    report = fedwitness.audit(run.folder)
    assert report.verdict == "valid" and report.checked["rounds"] >= 2


def test_the_network_commands(tmp_path):
    programs_or_skip()

    def status():
        return json.loads(cli("network", "status", "--json", cwd=tmp_path).stdout)

    try:
        assert "is up" in cli("network", "up", "--organisations", 2, cwd=tmp_path).stdout
        assert "has organisations: 2" in cli("network", "up", "--organisations", 3, cwd=tmp_path, code=2).stderr
        assert "hospital has joined" in cli("network", "add-org", "hospital", cwd=tmp_path).stdout
        assert "is taken" in cli("network", "add-org", "Hospital", cwd=tmp_path, code=2).stderr
        assert (
            "on the network of fabric-network" in cli("demo", "--ledger", "fabric", "--out", "run", cwd=tmp_path).stdout
        )
        assert (tmp_path / "run" / "private" / "keys" / "hospital" / "client-1.pem").exists()
        height = read_json(tmp_path / "run" / "checkpoint.json")["height"]

        cli("network", "down", "--node", "peer.org2", cwd=tmp_path)
        assert status()["state"] == "partly up"
        cli("network", "down", cwd=tmp_path)
        assert status()["state"] == "down"
        assert "is down" in cli("audit", "run", "--network", "fabric-network", cwd=tmp_path, code=2).stderr
        cli("network", "up", cwd=tmp_path)
        assert [node["last_block"] for node in status()["nodes"] if "peer" in node["name"]] == [height - 1] * 3
    finally:
        cli("network", "down", cwd=tmp_path)


def test_a_repair_goes_on_the_channel_of_its_parent(fabric, run, clean_run):
    first = run(ledger=on(fabric.path))
    with fedwitness.debug(first) as debugger:
        debugger.goto(1)
        again = debugger.restart()
        debugger.remove("client-1")
        repair = debugger.restart()
    assert again.final_model == clean_run.final_model != repair.final_model
    assert (repair.audit.verdict, repair.audit.tasks[0], repair.audit.checked["rounds"]) == (
        "valid",
        *first.audit.tasks,
        4,
    )
    manifest = read_json(path := repair.folder / "ledger" / "fabric.json")
    path.write_text(json.dumps(manifest | {"follows": []}))
    assert "parent" in [finding.code for finding in fedwitness.audit(repair).unchecked]
