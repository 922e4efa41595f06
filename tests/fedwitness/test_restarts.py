"""A restart is a new task on the same ledger. With nobody removed it must give the very same model."""

import os
import pickle
import shutil

import pytest

import fedwitness
from fedwitness.fl_nodes.exchange.store import file_digest
from tests.support.running import SMALL, cli, read_json, read_metrics, write

# What each remembers of round 1 decides rounds 3 and 4.
REMEMBERING = {
    "clients and rules": {
        "server": {"aggregator": "foolsgold"},
        "defenses": ["adaptive-clip", {"name": "upsample", "count": 1, "watch": 1}],
        "attacks": [
            {"name": "label-noise", "clients": ["client-0", "client-1"]},
            {"name": "stale-update", "clients": ["client-2", "client-3"]},
            {"name": "replace-global", "from_round": 2, "to_round": 2},
        ],
    },
    "traffic": {
        "attacks": [
            {"name": "nlafl", "count": 1, "watch": 1, "reset": True},
            {"name": "ledger-nlafl", "count": 1, "watch": 1, "reset": True},
        ]
    },
}
OWN = """
    import fedwitness

    class Growing(fedwitness.Attack):
        def attack_together(self, updates, context):
            self.times = getattr(self, "times", 0) + 1
            return {node: {n: self.times * d for n, d in update.items()} for node, update in updates.items()}

    class Fading(fedwitness.Defense):
        def on_client(self, update, rng):
            self.factor = getattr(self, "factor", 1) * 0.9
            return update * self.factor

    class InTurn:
        def __call__(self, clients, size, context):
            context.state["turn"] = context.state.get("turn", 0) + 1
            return [client for n, client in enumerate(clients) if n != context.state["turn"] % len(clients)]

    class Hoarding(fedwitness.Attack):
        def attack_data(self, samples, context):
            context.state["f"] = (n for n in [0]) if context.round_id > 1 else None
            return samples
"""


def restart(run, round_id, *removed, scenario=None, **options):
    with fedwitness.debug(run, scenario) as debugger:
        debugger.goto(round_id)
        debugger.remove(*removed)
        return debugger.restart(**options)


def contents(folder):
    return {path: file_digest(path) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    attacks = [{"name": "label-noise", "clients": ["client-1"], "rate": 1.0, "from_round": 2}]
    return fedwitness.run(SMALL | {"rounds": 3, "attacks": attacks}, tmp_path_factory.mktemp("restarts") / "noisy")


@pytest.mark.parametrize("name", REMEMBERING)
def test_with_nobody_removed_it_gives_the_same_model_whatever_was_remembered(name, run):
    first = run(rounds=4, clients={"count": 6, "per_round": 5}, report=False, **REMEMBERING[name])
    again = restart(first, 2)
    assert again.final_model == first.final_model
    assert [row["accuracy"] for row in again.metrics] == [row["accuracy"] for row in first.metrics]
    assert read_json(again.folder / "truth.json") == read_json(first.folder / "truth.json")
    assert again.summary["metrics"] == first.summary["metrics"] and again.summary["warnings"] == []
    report = fedwitness.audit(again)
    proved = [
        {(f.code, f.round_id) for f in report.findings if f.kind == "proof" and f.task_id == t} for t in report.tasks
    ]
    assert not report.unchecked and proved[1] == {proof for proof in proved[0] if proof[1] >= 2}


def test_own_plug_ins_run_only_on_the_users_word_and_keep_their_state(run, tmp_path):
    own = write(tmp_path / "own.py", OWN)
    first = run(
        rounds=3,
        attacks=[{"name": f"{own}:Growing", "clients": ["client-0"]}],
        defenses=[f"{own}:Fading"],
        server={"selector": f"{own}:InTurn"},
    )
    with pytest.raises(fedwitness.InputError, match=r"would run .*own\.py.* --scenario"):
        restart(first, 2)
    again = restart(first, 2, scenario=first.folder / "scenario.yaml")
    assert (again.final_model, again.audit.verdict) == (first.final_model, "valid")
    write(own, OWN.replace("0.9", "0.8"))
    with pytest.raises(fedwitness.InputError, match="does not give the task"):
        restart(first, 2, scenario=first.folder / "scenario.yaml")


def test_a_repair_names_its_parent_leaves_it_whole_and_is_audited_with_it(noisy, tmp_path):
    before = contents(noisy.folder)
    with fedwitness.debug(noisy) as debugger:
        debugger.goto(2)
        debugger.remove("client-1")
        foreseen = debugger.evaluate()
        repair = debugger.restart("wrong labels", tmp_path / "repair")
    assert contents(noisy.folder) == before
    old, new = fedwitness.ledger(noisy), fedwitness.ledger(repair)
    assert new[: len(old)] == old
    first, *later = new[len(old) :]
    assert (first["task_id"], first["round_id"], first["excluded"]) == ("task-2", 3, {"client-1": "removed"})
    assert (first["sha256"], repair.metrics[1]["accuracy"]) == (foreseen["sha256"], foreseen["accuracy"])
    assert [record["node_id"] for record in later].count("client-1") == 0
    assert read_metrics(repair.folder)[0] == read_metrics(noisy.folder)[0] and repair.summary["rounds"] == 3
    assert repair.metrics[1]["bytes_upload"] == noisy.metrics[1]["bytes_upload"] > 0
    assert repair.summary["parent"]["barred"] == ["client-1"]

    report = fedwitness.audit(repair, noisy.folder / "checkpoint.json")
    assert (report.verdict, report.tasks, report.checked["rounds"]) == ("valid", ["task-1", "task-2"], 5)
    (note,) = report.as_json()["notes"]
    assert (note["code"], note["task_id"]) == ("repair", "task-2") and "wrong labels" in note["message"]

    # A repair of a repair, at an earlier round: the barred stay out, and one removed once comes back.
    second = restart(repair, 1, "client-0", once=True)
    closings = [r for r in fedwitness.ledger(second, node="server") if r["task_id"] == "task-3"]
    assert [r["included"] for r in closings] == [["client-2"], ["client-0", "client-2"], ["client-0", "client-2"]]
    assert second.audit.verdict == "valid"
    with fedwitness.debug(repair) as debugger:
        debugger.goto(1)
        assert debugger.evaluate(without=["client-0"])["sha256"] == closings[0]["sha256"]
    third = restart(repair, 3, out=tmp_path / "third")
    assert (third.final_model, third.audit.verdict) == (repair.final_model, "valid")


def test_what_cannot_be_restarted_is_refused_and_nothing_is_written(noisy, run, tmp_path):
    copy = shutil.copytree(noisy.folder, tmp_path / "copy")
    for removed, options, message in [
        (["client-0", "client-1", "client-2"], {}, "min_clients"),
        ([], {"reason": "x" * 257}, "at most 256"),
        ([], {"out": copy / "inside"}, "outside it"),
        ([], {"out": noisy.folder}, "never overwrites"),
    ]:
        with pytest.raises(fedwitness.InputError, match=message):
            restart(copy, 2, *removed, **options)
    written = (copy / "scenario.yaml").read_text()
    for old, new, key in ("rate: 1.0\n", "rate: 0.5\n", "attacks"), ("count: 3", "count: 4", "clients.count"):
        edited = written[: written.index(key.rpartition(".")[2] + ":")]
        (copy / "edited.yaml").write_text(edited + written[len(edited) :].replace(old, new, 1))
        with pytest.raises(fedwitness.InputError, match=f"edited.yaml: {key}: "):
            restart(copy, 2, scenario=copy / "edited.yaml")
    for text, message in ("\t: [", "scenario.yaml"), (written.replace("anchor: null", "anchor: {}"), "send anchors"):
        (copy / "scenario.yaml").write_text(text)
        with pytest.raises(fedwitness.InputError, match=message):
            restart(copy, 2)
    (copy / "scenario.yaml").write_text(written)
    for lost, message in ("private/memory", "earlier release"), ("private", "own keys"):
        shutil.rmtree(copy / lost)
        with pytest.raises(fedwitness.InputError, match=message):
            restart(copy, 2)
    assert os.listdir(tmp_path) == ["copy"]

    with pytest.raises(fedwitness.InputError, match="same noise"):
        restart(run(rounds=1, defenses=["server-dp"], report=False), 1)
    hoarding = run(attacks=[{"name": f"{write(tmp_path / 'own.py', OWN)}:Hoarding"}], report=False)
    with pytest.raises(fedwitness.InputError, match="could not be kept"):
        restart(hoarding, 2, scenario=hoarding.folder / "scenario.yaml")


def test_a_folder_from_someone_else_cannot_run_code_through_what_an_attack_remembered(noisy, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    copy = shutil.copytree(noisy.folder, tmp_path / "copy")
    (copy / "private/memory/client-1/00000002.pickle").write_bytes(pickle.dumps(Marker()))
    assert "nothing built in keeps" in cli("debug", copy, "-c", "goto 2", "-c", "restart", code=1).stderr
    assert not (tmp_path / "ran").exists()
