"""A run that was killed goes on, and ends as if it had not been."""

import json
import os
import shutil
import signal
import subprocess

import pytest

import fedwitness
from tests.support import warm
from tests.support.fabric import programs_or_skip
from tests.support.long_run import LongRun
from tests.support.packets import has_user_namespaces, needs_packets
from tests.support.running import COMMAND, ROOT, SMALL, cli, read_json, read_metrics, write

TRAP = {"metrics": [f"{ROOT / 'tests/support/killing.py'}:Nothing"]}
BLOCK = ("fedwitness.ledger_gateway.embedded.storage", "BlockFile.append")
STORE = ("fedwitness.fl_nodes.exchange.store", "ModelStore._commit")
JOURNAL = ("fedwitness.runs.journal", "EventWriter.__call__")
MEMORY = ("fedwitness.fl_nodes.nodes.state", "StateStore.keep")

REMEMBERING = """
    import collections, fedwitness

    class Growing(fedwitness.Attack):
        def attack_after_training(self, update, context):
            turns = context.state.setdefault("turns", collections.defaultdict(lambda: 1))
            turns["so far"] += 1
            return {name: delta * turns["so far"] / 4 for name, delta in update.items()}

    class Drifting(fedwitness.Attack):
        def attack_together(self, updates, context):
            context.state["n"] = n = context.state.get("n", 0) + len(context.honest)
            return {node: {name: delta * (1 + n / 50) for name, delta in u.items()} for node, u in updates.items()}
        sees_honest = True

    class EverySecondDownload(fedwitness.Attack):
        usual_links = "download"
        def attack_reply(self, chunk, context):
            if chunk.covers(5000):
                context.state["n"] = context.state.get("n", 0) + 1
                if context.state["n"] % 2 == 0:
                    return fedwitness.Reset()
            return fedwitness.Forward()

    class CensorTheLast(fedwitness.Attack):
        def attack_exclusions(self, excluded, context):
            return {max(context.included): "absent"} if context.round_id == 2 else {}

    class Count:
        n = 0
        def __call__(self, context):
            self.n += 1
            return {"count": self.n}

    class ByTurns:
        def __call__(self, clients, size, context):
            context.state["turn"] = turn = context.state.get("turn", len(context.last_round)) + 1
            return [client for n, client in enumerate(clients) if n != turn % len(clients)]
"""


def stateful(tmp_path, **keys):
    """Something remembers in the server, in a client, among the colluders and in the interceptor."""
    code = write(tmp_path / "remembering.py", REMEMBERING)
    return {
        "metrics": [*TRAP["metrics"], f"{code}:Count"],
        "rounds": 8,
        "data": {"samples_per_client": 64},
        "clients": {"count": 7, "per_round": 6},
        "server": {"aggregator": "foolsgold", "selector": f"{code}:ByTurns"},
        "defenses": ["adaptive-clip"],
        "attacks": [
            {"name": f"{code}:Growing", "clients": ["client-0"]},
            f"{code}:CensorTheLast",
            {"name": "withhold", "clients": ["client-1"], "from_round": 3},
            {"name": f"{code}:Drifting", "clients": ["client-2", "client-3"]},
            {"name": f"{code}:EverySecondDownload", "clients": ["client-4"]},
            {"name": "nlafl", "clients": ["client-5", "client-6"], "count": 1, "watch": 2, "reset": True},
        ],
        **keys,
    }


def trapped(scenario, folder, trap, only_itself=False):
    """Starts the run or goes on with it."""
    file = write(folder.with_suffix(".yaml"), json.dumps(scenario))
    command = ["resume", folder] if folder.exists() else ["run", file, "--out", folder]
    environment = os.environ | {"KILL_AT": json.dumps(trap), "KILL": "self" if only_itself else "all"}
    return warm.run([*COMMAND, *command], env=environment, start_new_session=True)


def kill_at(scenario, folder, *traps):
    for trap in traps:
        done = trapped(scenario, folder, trap)
        assert done.returncode == -signal.SIGKILL, (trap, done.stderr)


def outcome(folder):
    """All but times, and what an attack only read: that includes the handshakes of new connections."""
    summary = read_json(folder / "summary.json")
    return (
        {
            key: summary[key]
            for key in ("status", "final_model", "accuracy", "metrics", "privacy", "verdict", "warnings")
        },
        [{key: cell for key, cell in row.items() if not key.startswith("seconds")} for row in read_metrics(folder)],
        [
            [act for act in attack["acts"] if act["action"] != "read"]
            for attack in read_json(folder / "truth.json")["attacks"]
        ],
    )


def test_a_kill_at_each_kind_of_write_changes_nothing(tmp_path):
    scenario, folder = stateful(tmp_path), tmp_path / "killed"
    kill_at(
        scenario,
        folder,
        ("fedwitness.network.authority", "write_secret", "after", "", 5),
        ("fedwitness.ledger_gateway.world_state", "KeyValues.update", "after", "salt", 3),
        (*BLOCK, "after", '"round_id":1,"node_id":"client', 3),
        (*STORE, "before", "", 2),
        (*MEMORY, "after", "colluders", 2),
        (*BLOCK, "before", '"server","round_id":4', 1),
        (*BLOCK, "after", '"server","round_id":5', 1),
        (*BLOCK, "after", '"round_id":5,"node_id":"client-1', 1),
        (*MEMORY, "after", "'client-0'", 2),
        ("fedwitness.experiment.metrics_table", "append_csv", "after", "'round': 7", 1),
        (*JOURNAL, "before", "round=8", 1),
        (*BLOCK, "after", "taskFinish", 1),
        ("fedwitness.experiment.recorder", "write_json", "before", "summary.json", 1),
    )
    result = fedwitness.resume(folder)
    assert outcome(folder) == outcome(unbroken := fedwitness.run(scenario, tmp_path / "unbroken").folder)
    assert result.audit.verdict == "valid" and len(set(result.summary["resumed_in"])) >= 5
    assert all(attack["acted"] for attack in read_json(unbroken / "truth.json")["attacks"])
    assert (folder / "report.html").exists() and not list(folder.rglob("*.part"))


def test_with_old_models_pruned_it_goes_on_from_what_the_rules_remembered(tmp_path):
    scenario, folder = stateful(tmp_path, keep_models=1), tmp_path / "killed"
    kill_at(
        scenario,
        folder,
        ("fedwitness.fl_nodes.exchange.retention", "_model_of", "before", "server/used/00000002", 9),
        (*MEMORY, "after", "'server'", 2),
        (*BLOCK, "after", '"round_id":7,"node_id":"client', 2),
    )
    result, whole = fedwitness.resume(folder), fedwitness.run(stateful(tmp_path), tmp_path / "whole")
    assert result.final_model == whole.final_model
    assert (result.audit.verdict, result.audit.unchecked[-1].code) == ("incomplete", "pruned")
    assert not [finding for finding in result.audit.findings if finding.kind == "proof"]
    assert len(list(folder.glob("nodes/server/models/*"))) <= 8


def test_privacy_is_spent_once_and_a_stop_on_accuracy_holds(tmp_path):
    private = {"name": "client-dp", "noise_multiplier": 0.001}
    scenario = SMALL | TRAP | {"rounds": 9, "stop_at_accuracy": 0.6, "defenses": [private]}
    kill_at(scenario, tmp_path / "killed", (*BLOCK, "after", '"local"', 5), (*BLOCK, "after", '"cohort":[]', 1))
    assert fedwitness.resume(tmp_path / "killed").summary["stop_reason"] == "accuracy"
    assert outcome(tmp_path / "killed") == outcome(fedwitness.run(scenario, tmp_path / "unbroken").folder)


@needs_packets
def test_on_packets_and_with_fewer_workers(tmp_path, clean_run):
    folder, network = tmp_path / "run", {"interceptor": "packets", "pcap": True}
    kill_at(SMALL | TRAP | {"network": network, "workers": 2}, folder, (*BLOCK, "after", '"local"', 4))
    write(folder / "scenario.yaml", (folder / "scenario.yaml").read_text().replace("workers: 2", "workers: 1"))
    assert fedwitness.resume(folder).final_model == clean_run.final_model
    assert sorted(path.name for path in folder.glob("*.pcap")) == ["traffic-2.pcap", "traffic.pcap"]


def test_on_a_fabric_network_of_its_own(tmp_path, clean_run):
    programs_or_skip()
    export = ("fedwitness.ledger_gateway.fabric.ledger", "FabricLedger.submit", "after", "'local'", 4)
    kill_at(SMALL | TRAP | {"ledger": "fabric"}, tmp_path / "run", export)
    result = fedwitness.resume(tmp_path / "run")
    assert (result.final_model, result.audit.verdict, result.audit.findings) == (clean_run.final_model, "valid", [])
    assert result.summary["resumed_in"] == [2] and not list(result.folder.glob("private/fabric/*/peer/data"))


def test_a_repair_goes_on_too(tmp_path):
    parent = fedwitness.run(SMALL | TRAP | {"rounds": 4, "defenses": ["adaptive-clip"]}, tmp_path / "parent")
    command = ["debug", parent, "--scenario", parent.folder / "scenario.yaml", "-c", "goto 2", "-c", "restart"]
    trap = {"KILL_AT": json.dumps((*BLOCK, "after", '"round_id":4,"node_id":"client', 1))}
    done = warm.run([*COMMAND, *command], env=os.environ | trap, start_new_session=True)
    assert done.returncode == -signal.SIGKILL
    repair = fedwitness.resume(tmp_path / "parent-repair-1")
    assert outcome(repair.folder) == outcome(parent.folder) and repair.summary["resumed_in"] == [4]


def test_a_worker_that_dies_in_a_transfer_is_replaced_and_nobody_is_blamed(tmp_path, clean_run):
    trap = ("fedwitness.fl_nodes.nodes.client", "Client.file_for", "before", "", 4)
    done = trapped(SMALL | TRAP | {"workers": 1}, tmp_path / "run", trap, only_itself=True)
    summary = read_json(tmp_path / "run" / "summary.json")
    assert (done.returncode, summary["final_model"]) == (0, clean_run.final_model)
    assert ["It was replaced" in warning for warning in summary["warnings"]] == [True]
    assert fedwitness.audit(tmp_path / "run").findings == []


@pytest.mark.skipif(not has_user_namespaces, reason="a small disk needs a mount namespace")
def test_a_full_disk_stops_the_run_and_loses_nothing(tmp_path, run):
    filling = """
        import pathlib, contextlib
        class Fill:
            def __call__(self, context):
                here = pathlib.Path(__file__).parent
                if context.round_id == 2 and not (here / "filled").exists():
                    (here / "filled").touch()
                    with contextlib.suppress(OSError):
                        (here / "disk" / "ballast").write_bytes(bytes(2**26))
                return {}
    """
    scenario = SMALL | {"rounds": 6, "metrics": [f"{write(tmp_path / 'fill.py', filling)}:Fill"]}
    write(tmp_path / "s.yaml", json.dumps(scenario))
    script = """
        mkdir disk && mount -t tmpfs -o size=40m none disk || exit 9
        "$0" run s.yaml --out disk/large --set rounds=100 2>refused; test $? = 2 && test ! -e disk/large || exit 8
        "$0" run s.yaml --out disk/run 2>failed; test $? = 1 || exit 7
        rm disk/ballast && "$0" resume disk/run --json
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, *COMMAND]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "would write about" in (refused := (tmp_path / "refused").read_text()) and "keep_models" in refused
    failed = (tmp_path / "failed").read_text()
    assert ("No space left" in failed or "disk is full" in failed) and "resume disk/run" in failed
    assert "Traceback" not in failed
    summary = json.loads(done.stdout)
    assert (summary["final_model"], summary["verdict"]) == (run(rounds=6).final_model, "valid")


def test_two_processes_cannot_write_one_run(tmp_path):
    run = LongRun(tmp_path / "run")
    try:
        run.reach_round(1)
        assert "only one process may write it" in cli("resume", run.folder, code=2).stderr
    finally:
        run.end()


def test_a_changed_run_is_refused_and_left_as_it_is(tmp_path):
    code = tmp_path / "killing.py"
    shutil.copy(ROOT / "tests/support/killing.py", code)
    kill_at(SMALL | {"metrics": [f"{code}:Nothing"]}, folder := tmp_path / "run", (*BLOCK, "after", '"local"', 4))
    for file, old, new, said in (
        (folder / "scenario.yaml", "seed: 0", "seed: 1", "seed: it has changed"),
        (code, "return {}", "return {'a': 1}", "killing.py has changed"),
    ):
        file.write_text((text := file.read_text()).replace(old, new))
        with pytest.raises(fedwitness.InputError, match=said):
            fedwitness.resume(folder)
        file.write_text(text)
    assert fedwitness.resume(folder).audit.verdict == "valid"


def test_what_there_is_nothing_to_resume_in(clean_run, tmp_path):
    before = (clean_run.folder / "summary.json").read_bytes()
    assert fedwitness.resume(clean_run).final_model == clean_run.final_model
    assert (clean_run.folder / "summary.json").read_bytes() == before
    assert "holds no run and no sweep" in cli("resume", tmp_path, code=2).stderr
    shutil.copytree(clean_run, tmp_path / "copy", ignore=shutil.ignore_patterns("private", "summary.json"))
    shutil.copytree(clean_run, tmp_path / "moved", ignore=shutil.ignore_patterns("ledger", "summary.json"))
    assert "If it was moved" in cli("resume", tmp_path / "moved", code=2).stderr
    assert "Run its scenario.yaml anew" in cli("resume", tmp_path / "copy", code=2).stderr


def test_a_worker_that_cannot_be_replaced_loses_nothing(tmp_path):
    editing = """
        import os, pathlib, fedwitness
        class Edit(fedwitness.Attack):
            def attack_data(self, *_):
                with pathlib.Path(__file__).open("a") as file:
                    file.write("#")
                os.kill(os.getpid(), 9)
    """
    with pytest.raises(fedwitness.RunFailed, match=r"cannot be replaced: .*edit.py has changed"):
        fedwitness.run(SMALL | {"attacks": [f"{write(tmp_path / 'edit.py', editing)}:Edit"]}, tmp_path / "run")
    assert (tmp_path / "run/scenario.yaml").exists() and read_json(tmp_path / "run/summary.json")["status"] == "failed"


def test_a_ban_from_a_pruned_round_is_no_proof_against_the_server(run):
    result = run(
        rounds=4,
        clients={"count": 5},
        keep_models=2,
        defenses=[{"name": "quarantine", "rounds": 5}],
        attacks=[{"name": "scale", "factor": 50, "clients": ["client-0"], "to_round": 1}],
    )
    assert (result.audit.verdict, result.metrics[-1]["excluded"]) == ("incomplete", 1)
