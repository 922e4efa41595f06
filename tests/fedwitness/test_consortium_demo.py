"""`fedwitness demo consortium`, and the server that it tells to cheat."""

import os
import re

import pytest

import fedwitness
from fedwitness.demos.commands import commands_in
from fedwitness.demos.hospitals import write_folder
from fedwitness.deployment.config import ServerConfig
from fedwitness.deployment.roles import serve
from fedwitness.deployment.server_attacks import ServerAttacks
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.running import cli, write


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def test_the_story_is_what_happened(tmp_path):
    said = cli("demo", "consortium", "--out", folder := tmp_path / "a room").stdout
    assert re.findall(r"(?m)^(\d)\. ", said) == list("12345") and "made up" in said
    pids = {int(pid) for pid in re.findall(r"process (\d+)", said)}
    assert len(pids) == 5 and all(map(is_gone, pids))

    (proof,) = fedwitness.audit(folder / "outsider/evidence").findings
    assert (proof.kind, proof.code, proof.node_id, proof.round_id) == ("proof", "wrong-aggregate", "server", 5)
    assert said.count(f"stops: proof against server, round 5, block {proof.block}") == 3
    rounds = Timeline.read(RunFolder(folder / "state/gateway")).rounds[:5]
    scores = [one.closing_record.record.silo_score.figures["accuracy"] for one in rounds]
    assert re.findall(r"right for (\d+%)", said) == [f"{score:.0%}" for score in scores] and scores[3] > 0.75
    assert "cheats on purpose: replace-global" in (folder / "logs/server.log").read_text()
    assert not list(folder.glob("state/*/final.safetensors"))


def test_a_role_that_fails_ends_the_demo_and_its_other_processes(tmp_path):
    write_folder(tmp_path)
    said = "waiting for a round, but server exited with 2, and last wrote: Error: .*no such file"
    with pytest.raises(fedwitness.RunFailed, match=said), commands_in(tmp_path) as commands:
        gateway = commands.start("gateway", "serve", "gateway", "gateway.yaml")
        commands.start("server", "serve", "server", "absent.yaml")
        commands.wait_for("a round", lambda: False, ["gateway", "server"])
    assert is_gone(gateway)


def test_only_the_option_makes_a_server_cheat(tmp_path):
    write_folder(tmp_path)
    cheat, config = tmp_path / "cheat.yaml", tmp_path / "server.yaml"
    with pytest.raises(fedwitness.InputError, match="attacks: unknown key"):
        ServerConfig.read(write(config, config.read_text() + cheat.read_text()))
    with pytest.raises(fedwitness.InputError, match="A deployed client does not take it"):
        serve("client", tmp_path / "lilliput.yaml", cheat)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("sign-flip", "attacks.0.name: 'sign-flip' is no built-in attack that a server can run alone"),
        ("mine.py:Attack", "is no built-in attack"),
        ("{name: censor, clients: 2}", "attacks.0.clients: name them"),
        ("{name: equivocate, sd: 1}", "attacks.0.sd: unknown key"),
        ("{name: censor, clients: [client-9]}", "the task has no 'client-9'"),
        ("{name: censor, from_round: 3}", "the task has only 2 rounds"),
        ("false-sum", "acts on secure aggregation, which is off"),
    ],
)
def test_an_attack_that_could_not_act_is_refused(entry, said, clean_run, tmp_path):
    task = Timeline.read(RunFolder(clean_run.folder)).task
    with pytest.raises(fedwitness.InputError, match=f"cheat.yaml: .*{said}"):
        ServerAttacks(write(tmp_path / "cheat.yaml", f"attacks: [{entry}]")).campaigns(task, 0, print)
