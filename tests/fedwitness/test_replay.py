"""A disclosure clears an honest client, proves a cheat, and never frames anyone."""

import copy
import json
import os
import shutil
import stat
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import fedwitness
from fedwitness.disclosure.file import DisclosureFile
from fedwitness.disclosure.inquiry import CODES
from fedwitness.experiment import commitments, platform
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.parts import put_back
from fedwitness.scenarios.resolving import as_written
from fedwitness.scenarios.rule_checks import build_rules
from fedwitness.settings.yaml_text import write_yaml
from tests.support import in_process
from tests.support.in_process import play
from tests.support.running import COMMAND, ROOT, cli, first_scenario, write
from tests.support.silos import Consortium

CLIENTS = ["client-0", "client-1", "client-2"]
DATA = {"samples_per_client": 70}
OWN = """
    import dataclasses, itertools, pathlib, numpy, torch, fedwitness

    pathlib.Path(__file__).with_name("loaded").touch()
    calls = itertools.count()

    def build(input_shape, classes, width: int = 8):
        layers = torch.nn.Flatten(), torch.nn.Linear(784, width), torch.nn.BatchNorm1d(width)
        return torch.nn.Sequential(*layers, torch.nn.Dropout(), torch.nn.Linear(width, classes))

    class Fading(fedwitness.Defense):
        def on_client(self, update, rng):
            self.factor = getattr(self, "factor", 1) * 0.9
            return update * self.factor

    class Unrepeatable(fedwitness.Defense):
        def on_client(self, update, rng):
            return update * (1 + next(calls) / 100)

    class Unseeded(fedwitness.Defense):
        def __init__(self):
            self.rng = numpy.random.default_rng()

        def on_client(self, update, rng):
            return update * self.rng.uniform(0.9, 1)

    class UnseededLater(fedwitness.Defense):
        factor = 1

        def on_client(self, update, rng):
            update, self.factor = update * self.factor, numpy.random.default_rng().uniform(0.9, 1)
            return update

    @dataclasses.dataclass
    class Shrink(fedwitness.Defense):
        factor: float = 1

        def on_client(self, update, rng):
            return update * self.factor

    class Feedback(fedwitness.Defense):
        def on_client(self, update, rng):
            update, self.noise = update - getattr(self, "noise", 0), rng.normal(0, 0.001)
            return update + self.noise

    class Jittery(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) + torch.tensor(numpy.random.randn(len(x), 10), dtype=torch.float32)

    def jittery():
        return Jittery(784, 10)
"""


def played(folder, **keys):
    """Play a run, and let every client disclose. Returns the files."""
    run = play(folder, **{"data": DATA} | keys)
    write(folder / "scenario.yaml", write_yaml(as_written(run.scenario)))
    return [fedwitness.disclose(folder, client, folder / client) for client in CLIENTS]


def really_run(folder, **keys):
    """Like `played`, for code that draws on the global generators, which `play` shares with the server's thread."""
    fedwitness.run({"rounds": 3, "data": DATA, "clients": {"count": 3}, "report": False} | keys, folder)
    return [fedwitness.disclose(folder, client, folder / client) for client in CLIENTS]


def proofs(report):
    return [(f.code, f.node_id, f.round_id) for f in report.findings if f.kind == "proof"]


def reasons(report):
    return " ".join(finding.message for finding in report.unchecked)


def attack(name, **keys):
    return {"attacks": [{"name": name, "clients": ["client-1"]} | keys]}


@pytest.fixture(scope="module")
def cheated(tmp_path_factory):
    """A real run in which client-1 scales its update a little, in round 2."""
    folder = tmp_path_factory.mktemp("cheated") / "run"
    keys = {"rounds": 3, "data": DATA, "clients": {"count": 3}, "report": False}
    report = fedwitness.audit(
        fedwitness.run(keys | attack("scale", factor=1.001, from_round=2, to_round=2), folder).folder
    )
    assert (report.verdict, report.findings, report.notes) == ("valid", [], [])
    return folder, [fedwitness.disclose(folder, client, folder.parent / client).path for client in CLIENTS]


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "scaffold", "clients": {"count": 3, "per_round": 2}, "rounds": 5},
        {"algorithm": "fednova", "clients": {"count": 3, "steps": 3, "momentum": 0.5, "schedule": "cosine"}},
        {"algorithm": "fedprox", "objective": {"name": "classification", "metric": "auc"}},
        {"defenses": ["client-dp"]},
        {"defenses": ["dp-sgd"], "rounds": 2},
        {"data": {"samples_per_client": 40}, "model": "cnn", "rounds": 2, "clients": {"count": 3, "augment": "crop"}},
        attack("label-flip", before_commitment=True),
    ],
    ids=lambda keys: str(next(iter(keys.values())))[:30],
)
def test_clients_that_train_on_what_they_committed_to_are_cleared(tmp_path, keys):
    report = fedwitness.audit(tmp_path, disclosures=played(tmp_path, **keys))
    assert (report.verdict, report.cleared) == ("valid", CLIENTS), reasons(report)


def test_a_scaffold_client_whose_update_was_lost_is_cleared(tmp_path):
    lost = iter([True])
    files = played(
        tmp_path, algorithm="scaffold", is_blocked=lambda _, holder, path: holder == "client-1" and next(lost, 0)
    )
    report = fedwitness.audit(tmp_path, disclosures=files, rounds=[3])
    assert ("transfer-failed", "client-1") in [(finding.code, finding.node_id) for finding in report.findings]
    assert (report.verdict, report.cleared) == ("valid", CLIENTS), reasons(report)


@pytest.mark.parametrize(
    ("keys", "code", "rounds"),
    [
        (attack("label-flip"), "wrong-update", [1, 2, 3]),
        (attack("lie-accuracy", from_round=3), "wrong-claim", [3]),
        (attack("inflate-samples", factor=2), "wrong-claim", [None, 1, 2, 3]),
        # Its state is off from then on, so its later rounds say nothing.
        (attack("sign-flip", from_round=2, to_round=2) | {"algorithm": "scaffold"}, "wrong-update", [2]),
    ],
)
def test_a_cheat_is_proved_in_its_rounds(tmp_path, keys, code, rounds):
    report = fedwitness.audit(tmp_path, disclosures=played(tmp_path, **keys))
    assert proofs(report) == [(code, "client-1", round_id) for round_id in rounds]
    assert (report.verdict, report.cleared) == ("invalid", ["client-0", "client-2"])


def test_the_commands_prove_a_cheat_from_evidence_that_has_no_local_model(cheated, tmp_path):
    folder, files = cheated
    said = cli("disclose", folder, "--node", "client-1", "--out", tmp_path / "one").stdout
    assert "holds the data of client-1, unencrypted: 70 training samples" in " ".join(said.split())
    assert stat.S_IMODE((tmp_path / "one").stat().st_mode) == 0o600
    fedwitness.evidence(folder, tmp_path / "evidence")
    audit = "audit", tmp_path / "evidence", "--disclosure", tmp_path / "one", "--disclosure", files[0]
    found = json.loads(cli(*audit, "--json", code=1).stdout)
    assert found["cleared"] == ["client-0"]
    assert [(f["code"], f["node_id"], f["round_id"]) for f in found["findings"]] == [("wrong-update", "client-1", 2)]


def test_chosen_rounds_clear_a_client_for_those_alone(cheated):
    folder, files = cheated
    report = fedwitness.audit(folder, disclosures=files[1], rounds=[1, 3])
    assert (report.verdict, report.cleared) == ("valid", ["client-1"])
    assert "In rounds 1, 3," in report.notes[0].message and "other rounds were not replayed" in report.notes[0].message
    report = fedwitness.audit(folder, disclosures=files[1], rounds=[9])
    assert (report.verdict, report.cleared) == ("incomplete", [])


def test_the_ledger_shows_nothing_of_what_a_commitment_hides(cheated):
    folder, files = cheated
    (opening,) = map(json.loads, DisclosureFile.read(files[0]).header.openings)
    public = b"".join(path.read_bytes() for path in (folder / "ledger").iterdir())
    assert commitments.digest_of_opening(DisclosureFile.read(files[0]).header.openings[0]).encode() in public
    for secret in opening["salt"], opening["samples_sha256"], *opening["setup"]["platform"]["calibration"].split():
        assert secret.encode() not in public


@pytest.mark.cold
def test_other_kernels_give_no_proof(cheated):
    folder, files = cheated
    kernels = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
    command = [*COMMAND, "audit", folder, "--json", *(f"--disclosure={file}" for file in files)]
    done = subprocess.run(command, env=os.environ | kernels, capture_output=True, text=True)
    found = json.loads(done.stdout)
    assert (done.returncode, found["findings"]) == (3, []) and "client-1" not in found["cleared"]
    assert all("another platform" in finding["message"] for finding in found["unchecked"])


def test_a_machine_that_only_has_the_same_name_gives_no_proof(cheated, monkeypatch):
    folder, files = cheated
    monkeypatch.setattr(platform, "_PATTERN_LENGTH", 4093)
    report = fedwitness.audit(folder, disclosures=files)
    assert (report.verdict, report.cleared) == ("incomplete", ["client-0", "client-2"])
    assert "at a distance of 0.001" in reasons(report) and "does not reproduce the calibration" in reasons(report)


def test_a_changed_disclosure_frames_nobody(cheated, tmp_path):
    folder, files = cheated
    original = DisclosureFile.read(files[0])
    (train, test), (text,) = original.samples(), original.header.openings
    changed = replace(original, path=tmp_path / "changed")
    changed.write(flipped := Samples(train.x, train.y[::-1]), test)
    with pytest.raises(fedwitness.InputError, match="was changed after it was written"):
        fedwitness.audit(folder, disclosures=changed.path)

    digest = commitments.digest_of_weights(commitments.as_arrays(flipped, test))
    openings = [text.replace(json.loads(text)["samples_sha256"], digest)]
    replace(changed, header=original.header.model_copy(update={"openings": openings})).write(flipped, test)
    report = fedwitness.audit(folder, disclosures=changed.path)
    assert (report.verdict, report.findings, report.cleared) == ("incomplete", [], [])
    assert "opens no commitment on this ledger" in reasons(report)


def test_bad_input_gets_one_error_and_loses_nothing(cheated, tmp_path):
    folder, files = cheated
    cut, notes = tmp_path / "cut", write(tmp_path / "notes.txt", "mine")
    cut.write_bytes(files[0].read_bytes()[:-5])
    model = next(folder.glob("nodes/server/models/*"))
    for file, said in (cut, "not a whole file"), (model, "not a whole file"), (tmp_path / "none", "there is no file"):
        with pytest.raises(fedwitness.InputError, match=said):
            fedwitness.audit(folder, disclosures=file)
    with pytest.raises(fedwitness.InputError, match="need --disclosure"):
        fedwitness.audit(folder, rounds=[1])
    fedwitness.evidence(folder, tmp_path / "evidence")
    for arguments, said in (
        ((folder, "client1", tmp_path / "new"), "client-1"),
        ((folder, "client-1", notes), "holds something else"),
        ((folder, "client-1", files[0]), "holds something else"),
        ((folder, "client-1", tmp_path / "no" / "new"), "no folder"),
        ((tmp_path / "evidence", "client-1", tmp_path / "new"), "holds no private/"),
    ):
        with pytest.raises(fedwitness.InputError, match=said):
            fedwitness.disclose(*arguments)
    assert notes.read_text() == "mine" and DisclosureFile.read(files[0]).header.node_id == "client-0"


def test_only_code_that_the_auditor_names_is_run(tmp_path):
    own = write(tmp_path / "own" / "own.py", OWN)
    model = {"name": f"{own}:build", "width": 5}
    files = really_run(run := tmp_path / "run", model=model, defenses=[f"{own}:Fading"])
    (copy := tmp_path / "copy").mkdir()
    shutil.copy(own, copy)
    found = json.loads(cli("audit", run, f"--disclosure={files[0].path}", "--json", cwd=copy, code=3).stdout)
    assert found["cleared"] == [] and not (copy / "loaded").exists()
    assert "'own.py:build' is not built in; supply it with --model" in found["unchecked"][-1]["message"]
    report = fedwitness.audit(run, disclosures=files, model=f"{copy}/own.py:build", rules=[f"{copy}/own.py:Fading"])
    assert (report.verdict, report.cleared) == ("valid", CLIENTS), reasons(report)


@pytest.mark.parametrize("name", ["Unrepeatable", "Unseeded", "UnseededLater"])
def test_code_that_does_not_repeat_gives_no_proof(tmp_path, name):
    rule = f"{write(tmp_path / 'own.py', OWN)}:{name}"
    files = played(run := tmp_path / "run", defenses=[rule])
    report = fedwitness.audit(run, disclosures=files, rules=[rule])
    assert (report.verdict, report.cleared) == ("incomplete", []) and "the same result twice" in reasons(report)


def test_a_model_that_draws_numbers_as_it_is_scored_is_cleared(tmp_path):
    model = f"{write(tmp_path / 'own.py', OWN)}:jittery"
    files = really_run(run := tmp_path / "run", model=model, rounds=2)
    report = fedwitness.audit(run, disclosures=files[1], model=model)
    assert (report.verdict, report.cleared) == ("valid", ["client-1"]), reasons(report)


def test_a_client_that_was_shown_another_version_of_the_task_gets_no_proof(tmp_path, monkeypatch):
    build = in_process.build_client

    def misled(setup, node, load_data):
        committer = copy.copy(setup.committer)
        committer._task_tx_id = "ab" * 32
        return build(replace(setup, committer=committer, algorithm=replace(setup.algorithm, mu=1.0)), node, load_data)

    monkeypatch.setattr(in_process, "build_client", misled)
    report = fedwitness.audit(tmp_path, disclosures=played(tmp_path, algorithm="fedprox", rounds=1))
    assert (proofs(report), report.cleared) == ([], []) and "another version of the task" in reasons(report)


def test_a_silo_that_trained_a_round_twice_gets_no_proof(tmp_path, monkeypatch):
    """Its first record reached the ledger late, and its state is that of the second training."""
    store = Client.store

    def twice(client, draft):
        fields = store(client, draft)
        put_back(client.trainer.parts, {})
        client.train(replace(draft.assignment, repeats=1))
        return fields

    monkeypatch.setattr(Client, "store", lambda c, d: (twice if d.assignment.round_id == 1 else store)(c, d))
    rule = f"{write(tmp_path / 'own.py', OWN)}:Feedback"
    files = played(run := tmp_path / "run", defenses=[rule], rounds=2)
    report = fedwitness.audit(run, disclosures=files, rules=[rule])
    assert proofs(report) == [] and "other trainings" in reasons(report)


@pytest.mark.parametrize("before", [[], [{"name": "client-dp"}]], ids=["none", "client-dp"])
def test_a_client_that_starts_again_with_a_defence_of_its_own_is_cleared(tmp_path, monkeypatch, before):
    rule, build = f"{write(tmp_path / 'own.py', OWN)}:Shrink", in_process.build_client
    changed = first_scenario({"defenses": [*before, {"name": rule, "factor": 0.5}]})

    def starting_again(setup, node, load_data):
        client, defenses = build(setup, node, load_data), build_rules(changed).defenses
        data, folder = setup.model.data, tmp_path / "run" / "private" / "commitments"
        committer = commitments.Committer(changed, setup.view, setup.model.engine(), data, defenses, folder)
        later = build(replace(setup, committer=committer, defenses=defenses), node, load_data)

        def publish(fields, round_id):
            later.join()
            later.publish(fields, round_id)
            vars(client).update(vars(later), publish=later.publish)

        client.publish = publish
        return client

    monkeypatch.setattr(in_process, "build_client", starting_again)
    files = played(run := tmp_path / "run", defenses=before, rounds=2)
    for rounds in [], [2]:
        report = fedwitness.audit(run, disclosures=files[0], rules=[rule], rounds=rounds)
        assert (proofs(report), report.cleared) == ([], ["client-0"]), reasons(report)


@pytest.mark.parametrize(
    ("shown", "said"),
    [
        (lambda given: {"global_tx_id": "ab" * 32, "payload": {n: v + 1 for n, v in given.payload.items()}}, "shown"),
        (lambda given: {"confirmed_round": None}, "other trainings"),
    ],
    ids=["another payload", "its last update as lost"],
)
def test_a_server_that_shows_a_client_another_history_cannot_frame_it(tmp_path, monkeypatch, shown, said):
    train = Client.train

    def misled(client, assignment):
        is_victim = (client.node.node_id, assignment.round_id) == ("client-1", 2)
        return train(client, replace(assignment, **shown(assignment)) if is_victim else assignment)

    monkeypatch.setattr(Client, "train", misled)
    report = fedwitness.audit(tmp_path, disclosures=played(tmp_path, algorithm="scaffold"))
    assert (proofs(report), report.cleared) == ([], ["client-0", "client-2"]) and said in reasons(report)


def test_a_client_that_leaves_out_the_tasks_noise_is_proved(tmp_path, monkeypatch):
    monkeypatch.setattr(commitments, "has_step", lambda defense, step: False)
    report = fedwitness.audit(tmp_path, disclosures=played(tmp_path, defenses=["client-dp"], rounds=1)[1:2])
    assert proofs(report) == [("wrong-setup", "client-1", 1)]


def test_a_repair_is_replayed_with_the_state_of_its_parent(tmp_path):
    keys = {"rounds": 4, "data": DATA, "clients": {"count": 3}, "algorithm": "scaffold", "report": False}
    with fedwitness.debug(fedwitness.run(keys, tmp_path / "run").folder) as session:
        session.goto(2)
        session.remove("client-2")
        repaired = session.restart(out=tmp_path / "repaired").folder
    files = [fedwitness.disclose(repaired, client, tmp_path / client) for client in CLIENTS]
    report = fedwitness.audit(repaired, disclosures=files)
    assert (report.verdict, report.cleared, len(report.tasks)) == ("valid", CLIENTS, 2), reasons(report)


def table(path, count):
    x = np.random.default_rng(count).normal(size=(count, 3))
    np.savetxt(path, np.column_stack([x, x.sum(axis=1) > 0]), "%.4f", ",", header="a,b,c,ill", comments="")
    return {"name": "csv", "path": str(path), "label": "ill"}


def test_a_silo_with_secret_noise_and_new_patients_commits_anew_and_is_cleared(tmp_path):
    noise = {"defenses": [{"name": "client-dp", "noise_multiplier": 0.001}]}
    with closing(Consortium(tmp_path, secure_aggregation=False, **noise)) as consortium:
        consortium.gateway.configure()
        server = consortium.serving(rounds=40, clients={"count": 2}, data=table(tmp_path / "server.csv", 50))
        north, south = (
            consortium.client(name, data=table(tmp_path / f"{name}.csv", 60)) for name in ("north", "south")
        )
        consortium.start_with(north, south)
        north.says("round 2: publishes")
        north.kill()
        shutil.copy(tmp_path / "north.csv", tmp_path / "old.csv")
        table(tmp_path / "north.csv", 90)
        for silo in north.start(), south, server:
            silo.ends()
        folder = consortium.run_folder()
    assert "it has committed anew" in north.log
    assert [record["num_samples"] for record in fedwitness.ledger(folder, 40, "north")] == [72]

    new = fedwitness.disclose(north.state, "north", tmp_path / "new")
    assert "opens the client's noise" in new.notes[1] and "1 other version" in new.notes[2]
    report = fedwitness.audit(folder, disclosures=[new, fedwitness.disclose(south.state, "south", tmp_path / "s")])
    assert (report.verdict, report.cleared) == ("incomplete", ["south"])
    assert ("committed-anew", "north") in [(note.code, note.node_id) for note in report.notes]
    old = fedwitness.disclose(north.state, "north", tmp_path / "old", data=tmp_path / "old.csv")
    report = fedwitness.audit(folder, disclosures=[old, new])
    assert (report.verdict, report.cleared) == ("valid", ["north"]), reasons(report)
    table(tmp_path / "south.csv", 61)
    with pytest.raises(fedwitness.InputError, match="not those that it committed to"):
        fedwitness.disclose(south.state, "south", tmp_path / "later")


def test_every_finding_is_documented():
    assert [code for code in CODES if f"`{code}`" not in (ROOT / "docs" / "replay.md").read_text()] == []
