import json
import shlex
import shutil
import subprocess
import sys

import pytest

from fedwitness.scenarios.loading import BUNDLED
from fedwitness.terminal.output import print_table, text
from scripts.matrix.rows import CAREFUL, EVASIVE, ON_THE_EXCHANGE, SIDE_DOORS
from tests.support.running import cli, read_json, write


def test_a_table_lines_up_wide_characters_and_escapes_control_ones(capsys):
    print_table(("node", "n"), [("東京", 5), ("a\x1b", 100)], numeric=(1,))
    assert capsys.readouterr().out.splitlines() == ["node     n", "東京     5", "a\\x1b  100"]


def test_the_demo_shows_the_protocol_and_its_suggestions_work(tmp_path):
    shown = cli("demo", "--out", "my demo", cwd=tmp_path).stdout
    steps = [line.split()[1] for line in shown.splitlines() if line.startswith(("  server", "  client"))]
    assert [steps.count(step) for step in ("metadataPublish", "metadataGet", "dataGet")] == [16, 20, 20]
    assert shown.index("round 1/5  accuracy") < shown.index("Round 2") < shown.index("Verdict: valid")
    assert read_json(tmp_path / "my demo" / "summary.json")["accuracy"] >= 0.85
    for command in shown.split("Try next\n")[1].splitlines():
        cli(*shlex.split(command)[1:], cwd=tmp_path)


@pytest.mark.parametrize("name", sorted(BUNDLED))
def test_each_bundled_scenario_runs_by_name(tmp_path, name):
    done = cli("run", name, "--out", tmp_path, "--json")
    summary = json.loads(done.stdout)
    assert summary["verdict"] == ("invalid" if name == "cheating-server" else "valid")
    assert summary["warnings"] == [] and "left]" in done.stderr
    if name == "cheating-server":
        shown = cli("audit", tmp_path, code=1).stdout
        assert "PROOF against server, round 3, block 18" in shown and "values of '1.weight' differ" in shown


def test_ledger_and_audit_as_json(clean_run):
    (record,) = json.loads(cli("ledger", clean_run.folder, "--round", 2, "--node", "client-1", "--json").stdout)
    assert record.keys() == {
        *("task_id", "round_id", "node_id", "role", "num_samples", "training_accuracy", "test_accuracy"),
        *(
            "training_loss",
            "hyperparameters",
            "weights_file",
            "sha256",
            "size",
            "base_sha256",
            "base_accuracy",
        ),
        *("provenance", "block", "tx_id"),
    }
    assert (record["round_id"], record["node_id"], record["num_samples"]) == (2, "client-1", 200)
    done = cli("audit", clean_run.folder, "--checkpoint", clean_run.folder / "checkpoint.json", "--json")
    assert json.loads(done.stdout) == {
        "verdict": "valid",
        "anchored_through": 15,
        "findings": [],
        "unchecked": [],
        "cleared": [],
    }


def test_an_incomplete_audit_exits_3(clean_run, tmp_path):
    shutil.copytree(clean_run.folder / "ledger", tmp_path / "ledger")
    assert "Verdict: incomplete" in cli("audit", tmp_path, code=3).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audit", "nowhere"], "nowhere is not a folder"),
        (["ledger", "."], "holds no ledger/"),
        (["run", "absent.yaml"], "absent.yaml: there is no such file"),
        (["run", "demo", "--set", "rounds=[bold]", "--json"], "not ['bold']"),
        (["run", "demo", "--set", "data.samples_per_client=9000"], "data.samples_per_client: 2 clients need"),
        (["run"], "Missing argument"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(tmp_path, arguments, message):
    done = cli(*arguments, cwd=tmp_path, code=2)
    assert message in done.stderr and done.stdout == "" and list(tmp_path.iterdir()) == []


def test_a_dry_run_prints_the_scenario_and_writes_nothing(tmp_path):
    shown = json.loads(cli("run", "drop", "--dry-run", "--json", "--set", "seed=4", cwd=tmp_path).stdout)
    assert (shown["runs"], shown["scenario"]["seed"], shown["scenario"]["attacks"][0]["reset"]) == (
        1,
        4,
        False,
    )
    assert list(tmp_path.iterdir()) == []


def test_what_a_plug_in_prints_stays_out_of_the_json(tmp_path):
    chatty = """
        import fedwitness
        print("hi")

        class A(fedwitness.Attack):
            def attack_data(self, samples, context):
                print("ho")
                return samples
    """
    write(tmp_path / "chatty.py", chatty)
    write(tmp_path / "s.yaml", "{rounds: 1, attacks: [chatty.py:A], report: false}")
    done = cli("run", "s.yaml", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["verdict"] is None and "ho" in done.stderr


def test_list_gives_the_paper_of_each_rule_and_attack_on_learning():
    listed = json.loads(cli("list", "--json").stdout)
    without = {e["name"] for kind in ("attacks", "aggregators", "defenses") for e in listed[kind] if not e["paper"]}
    on_sums = "false-sum", "isolate-client", "bad-shares", "junk-vector", "drop-out"
    own = *ON_THE_EXCHANGE, *SIDE_DOORS, *CAREFUL, *on_sums, "lying-witness", "reroute", "quarantine"
    assert without == {*own, *EVASIVE} - {"nlafl"}


def test_list_names_the_attacks_with_their_parameters():
    attacks = {entry["name"]: entry["parameters"] for entry in json.loads(cli("list", "--json").stdout)["attacks"]}
    assert attacks.keys() >= {"drop", "delay", "tamper", "label-noise", "replace-global"}
    assert attacks["label-noise"] == {"rate": 0.5} and "rate: 0.5" in cli("list").stdout


@pytest.mark.parametrize("command", ["audit", "ledger", "--help"])
def test_reading_commands_do_not_import_torch(clean_run, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "fedwitness", command, clean_run.folder]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported


def test_a_script_with_no_main_guard_runs_once(tmp_path):
    write(
        tmp_path / "script.py",
        "import fedwitness\nprint('once')\nprint(fedwitness.run({'rounds': 1}).audit.verdict)",
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("once\nvalid\n", "")


def test_text_from_a_file_cannot_steer_the_terminal():
    assert text("[red]\x1b[2J\r:smile:").plain == r"[red]\x1b[2J\r:smile:"
