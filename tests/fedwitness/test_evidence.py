"""What an evidence folder holds, how it audits, and what the command refuses."""

import json
import shutil
import tarfile

import pytest
from typer.testing import CliRunner

import fedwitness
from fedwitness.evidence_folder import writing
from fedwitness.runs.folder import RunFolder, write_json
from fedwitness.runs.stored_ledger import current_checkpoint
from fedwitness.terminal.cli import app
from tests.support.history import History, model, rewrite, sql
from tests.support.in_process import play
from tests.support.running import ROOT


@pytest.fixture
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("evidence") / "for" / "auditor"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/fixtures/release-1/runs.tar.xz") as archive:
        archive.extractall(folder, filter="tar")
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def models_in(folder):
    return {path.stem for path in folder.rglob("*.safetensors")}


def digests(run, role):
    return {record["sha256"] for record in fedwitness.ledger(run) if record["role"] == role}


def codes(report):
    return [finding.code for finding in (*report.findings, *report.unchecked)]


def assert_nothing_written(out):
    assert list(out.parent.parent.iterdir()) == []


def test_a_plain_run_gives_its_ledger_and_global_models_and_audits_as_incomplete(history, tmp_path, out):
    history.start().play_to_the_end()
    history.store("server", model(77))  # No record names it.
    written = fedwitness.evidence(tmp_path, out)
    held = {f"nodes/server/models/{sha256}.safetensors" for sha256 in digests(tmp_path, "global")}
    assert contents(out) == {"evidence.json", "checkpoint.json", "ledger/ledger.sqlite", *held}
    assert {file.path for file in written.manifest.files} == held
    assert {file.sha256 for file in written.manifest.left_out} == digests(tmp_path, "local")
    assert {path.relative_to(tmp_path).as_posix() for path in writing.default_files(tmp_path).values()} == held
    report = fedwitness.audit(written, out / "checkpoint.json")
    assert (report.verdict, codes(report), report.anchored_through) == ("incomplete", ["left-out"], 15)
    assert fedwitness.ledger(out) == fedwitness.ledger(tmp_path)


def test_only_the_local_models_prove_a_wrong_average_and_the_records_prove_the_rest(history, tmp_path, out):
    history.start().all_publish()
    history.publish_global(model(5), num_samples=7)
    assert codes(fedwitness.audit(fedwitness.evidence(tmp_path, out / "a"))) == ["wrong-figures", "left-out"]
    whole = fedwitness.evidence(tmp_path, out / "b", with_local_models=True)
    assert codes(fedwitness.audit(whole)) == ["wrong-figures", "wrong-aggregate"]
    assert "clients' own models" in whole.manifest.notices[0]


@pytest.mark.parametrize("server_rate", [1.0, 0.5])
def test_a_global_model_made_from_one_client_is_left_out_and_named(history, tmp_path, out, server_rate):
    history.start(server_learning_rate=server_rate).publish_local("client-1", model(8))
    history.publish_global(model(8 * server_rate), {"client-0": "absent", "client-2": "absent"})
    lone = history.opening["sha256"]
    history.play_to_the_end()
    manifest = fedwitness.evidence(tmp_path, out / "a").manifest
    assert models_in(out) == digests(tmp_path, "global") - {lone}
    assert [(f.kind, f.round_id, f.clients) for f in manifest.left_out if f.sha256 == lone] == [
        ("single-client-model", 2, ["client-1"])
    ]
    assert "round 2 (client-1). They are left out" in manifest.notices[0]
    assert codes(fedwitness.audit(out / "a")) == ["left-out"]
    whole = fedwitness.evidence(tmp_path, out / "b", with_local_models=True).manifest
    assert lone in models_in(out) and "round 2 (client-1). They are held" in whole.notices[1]


def test_no_file_that_a_client_signed_is_held_even_if_the_server_signed_it_too(history, tmp_path, out):
    history.start().publish_local("client-0", model(0))
    history.all_publish()
    history.publish_global(history.weights[history.answers["client-2"]["sha256"]])
    fedwitness.evidence(tmp_path, out)
    assert models_in(out) == set()
    assert codes(fedwitness.audit(out)) == ["left-out"]


def test_a_repair_does_not_give_away_the_client_that_it_leaves_out(history, ledger, consortium, tmp_path, out):
    first = history.start().opening
    history.all_publish()
    answers = history.answers
    history.publish_global()
    parent = {"task_id": "task", "round_id": 1, "sha256": first["sha256"], "reason": "", "without": ["client-1"]}
    repair = History(ledger, consortium, history.nodes, "repair").create(parent=parent)
    repair.join("server")
    repair.opening, repair.answers, repair.weights = first, answers, history.weights
    repair.publish_global(excluded={"client-1": "removed"})
    manifest = fedwitness.evidence(tmp_path, out).manifest
    assert models_in(out) == {first["sha256"], repair.opening["sha256"]}
    assert [f.clients for f in manifest.left_out if f.sha256 == history.opening["sha256"]] == [["client-1"]]


def test_a_global_model_that_is_gone_keeps_its_own_finding(history, tmp_path, out):
    history.start().play_to_the_end()
    final = history.opening["sha256"]
    (tmp_path / f"nodes/server/models/{final}.safetensors").unlink()
    manifest = fedwitness.evidence(tmp_path, out).manifest
    assert [file.sha256 for file in manifest.missing] == [final] and "lacks 1 of" in manifest.notices[-1]
    assert codes(fedwitness.audit(out)) == ["model-missing", "left-out"]


def test_a_forged_manifest_hides_neither_damage_nor_a_gap(history, tmp_path, out):
    history.start().play_to_the_end()
    gone, changed, *_ = fedwitness.evidence(tmp_path, out, with_local_models=True).manifest.files
    manifest = json.loads((out / "evidence.json").read_text())
    write_json(out / "evidence.json", manifest | {"files": [], "left_out": manifest["files"]})
    (out / gone.path).unlink()
    assert fedwitness.audit(out).verdict == "incomplete"
    (out / changed.path).write_bytes(b"other")
    assert fedwitness.audit(out).verdict == "invalid"
    assert fedwitness.audit(tmp_path).verdict == "valid"


@pytest.mark.parametrize(("text", "said"), [('{"format": 2}', "has format 2"), ("[", "is not a manifest")])
def test_a_manifest_that_cannot_be_read_is_bad_input(history, tmp_path, text, said):
    (tmp_path / "evidence.json").write_text(text)
    with pytest.raises(fedwitness.InputError, match=said):
        fedwitness.audit(tmp_path)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ("server", "was changed after"),
        ("client-1", "was changed after"),
        ("block", "Block 6 is damaged"),
        ("cut", "its tail was cut"),
        ("refused", "Block 6 is damaged"),
    ],
)
def test_damage_in_the_source_is_refused(history, consortium, tmp_path, out, damage, said):
    history.start().play_to_the_end()
    if damage == "block":
        sql(tmp_path, "UPDATE blocks SET body = x'00' WHERE number = 6")
    elif damage == "cut":
        write_json(tmp_path / "checkpoint.json", current_checkpoint(RunFolder(tmp_path)).model_dump())
        sql(tmp_path, "DELETE FROM blocks WHERE number > 9")
    elif damage == "refused":
        rewrite(tmp_path, consortium.gateway, lambda envelopes: envelopes[:5] + envelopes[6:])
    else:
        next((tmp_path / "nodes" / damage / "models").iterdir()).write_bytes(b"other")
    with pytest.raises(fedwitness.DamagedLedger, match=said):
        fedwitness.evidence(tmp_path, out)
    assert_nothing_written(out)


def test_out_must_be_empty_and_outside_the_run(history, tmp_path, out):
    history.start()
    out.mkdir(parents=True)
    (link := out.with_name("link")).symlink_to(tmp_path)
    fedwitness.evidence(tmp_path, out)
    assert {path.name for path in out.iterdir()} == {"evidence.json", "checkpoint.json", "ledger", "nodes"}
    refused = {
        out: "not an empty folder",
        out / "evidence.json": "not an empty folder",
        out / "evidence.json" / "new": "not a folder",
        tmp_path / "new": "is inside",
        link / "new": "is inside",
    }
    for path, said in refused.items():
        with pytest.raises(fedwitness.InputError, match=said):
            fedwitness.evidence(tmp_path, path)
    with pytest.raises(fedwitness.InputError, match="is evidence without local models"):
        fedwitness.evidence(out, out.with_name("more"), with_local_models=True)


def test_an_interruption_leaves_nothing(history, tmp_path, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    history.start()
    monkeypatch.setattr(writing, "write_json", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fedwitness.evidence(tmp_path, out)
    assert_nothing_written(out)


@pytest.mark.parametrize("name", ["fltrust", "median-batchnorm", "median-of-one", "repair", "interrupted"])
def test_a_run_of_the_first_release(released, out, name):
    run = released / name
    manifest = fedwitness.evidence(run, out / "a").manifest
    assert models_in(out) <= digests(run, "global") - digests(run, "local")
    assert ("server-model" in {file.kind for file in manifest.left_out}) == (name == "fltrust")
    report, full = fedwitness.audit(out / "a"), fedwitness.audit(run)
    assert [finding.code for finding in report.unchecked] == ["left-out"]
    assert set(report.findings) <= set(full.findings)
    assert fedwitness.audit(fedwitness.evidence(run, out / "b", with_local_models=True)).as_json() == full.as_json()
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert not any(text in path.read_bytes() for text in (b"PRIVATE KEY", b"127.0.0.1", b"/tmp/"))


def test_a_fabric_export_is_copied_without_other_files(tmp_path, out):
    run = shutil.copytree(ROOT / "tests/fixtures/fabric-1", tmp_path / "run")
    blocks = contents(run / "ledger")
    (run / "ledger/blocks/notes.txt").write_text("private")
    written = fedwitness.evidence(run, out, with_local_models=True)
    assert contents(out / "ledger") == blocks and "whole Fabric channel" in written.manifest.notices[-1]
    kept = run / "checkpoint.json"
    assert fedwitness.audit(out, kept).as_json() == fedwitness.audit(run, kept).as_json()


def test_a_deployment_takes_the_gateways_ledger_and_the_servers_models(released, out):
    server, gateway = (released / "deployed" / role / "state" for role in ("server", "gateway"))
    with pytest.raises(fedwitness.InputError, match="with --ledger"):
        fedwitness.evidence(server, out)
    with pytest.raises(fedwitness.InputError, match="belongs to the task"):
        fedwitness.evidence(server, out, ledger=ROOT / "tests/fixtures/fabric-1")
    snapshot = fedwitness.evidence(gateway, out / "ledger-only")
    assert "A gateway has only the ledger" in snapshot.manifest.notices[-1]
    arguments = ["evidence", str(server), "--ledger", str(snapshot.folder), "--out"]
    listing = CliRunner().invoke(app, [*arguments, str(out / "a")]).output
    holds, left_out = listing.split("Left out")
    assert f"{len(digests(gateway, 'global'))} global models" in holds and "local models" in left_out
    printed = json.loads(CliRunner().invoke(app, [*arguments, str(out / "b"), "--with-local-models", "--json"]).output)
    assert printed == json.loads((out / "b/evidence.json").read_text()) | {"folder": str(out / "b")}
    assert fedwitness.audit(out / "b", gateway / "checkpoint.json").verdict == "valid"


def test_another_folder_than_the_servers_is_refused_and_a_pruned_one_is_not(released, tmp_path, out):
    server, gateway = (released / "deployed" / role / "state" for role in ("server", "gateway"))
    first, *_, last = (record["sha256"] for record in fedwitness.ledger(gateway) if record["role"] == "global")

    def only(node, sha256):
        (models := tmp_path / node / "nodes" / node / "models").mkdir(parents=True, exist_ok=True)
        shutil.copy(server / f"nodes/server/models/{sha256}.safetensors", models)
        return tmp_path / node

    with pytest.raises(fedwitness.InputError, match="is not the server's folder"):
        fedwitness.evidence(only("client-0", last), out, ledger=gateway)
    with pytest.raises(fedwitness.InputError, match="has none of the trained models"):
        fedwitness.evidence(only("server", first), out, ledger=gateway)  # Another task with the same seed has that too.
    assert_nothing_written(out)
    manifest = fedwitness.evidence(only("server", last), out, ledger=gateway).manifest
    assert {file.sha256 for file in manifest.files} == {first, last} and manifest.missing


def test_the_sender_is_told_what_else_a_replay_needs(history, tmp_path, out):
    history.start(secret_sha256="ab" * 32, aggregator={"name": "own.py:Rule", "source_sha256": "cd" * 32})
    code, secret = fedwitness.evidence(tmp_path, out, with_local_models=True).manifest.notices
    assert "To replay own.py:Rule" in code and "noise.secret" in secret


def test_payloads_are_left_out_and_the_report_needs_only_the_ledger(tmp_path, out):
    play(tmp_path, algorithm="scaffold", rounds=2)
    manifest = fedwitness.evidence(tmp_path, out).manifest
    assert {file.kind for file in manifest.left_out} == {"server-payload", "local-model"}
    assert codes(fedwitness.audit(out)) == ["left-out"]
    assert "incomplete" in fedwitness.report(out).read_text()
