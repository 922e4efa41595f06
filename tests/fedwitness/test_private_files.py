"""A damaged file in private/ is named, and the run is left as it was."""

import json
import os
import shutil
import signal
from contextlib import closing

import pytest

import fedwitness
from fedwitness.ledger_gateway.world_state import KeyValues
from fedwitness.runs.locks import write_lock
from tests.support import warm
from tests.support.running import COMMAND, ROOT, SMALL, cli, write

COUNTING = """
    import fedwitness

    class Counting(fedwitness.Attack):
        def attack_after_training(self, update, context):
            context.state["n"] = n = context.state.get("n", 0) + 1
            return {name: delta / n for name, delta in update.items()}
"""
DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 4]),
    "emptied": lambda file: file.write_bytes(b""),
    "garbage": lambda file: file.write_bytes(bytes(range(255, 0, -1)) * 20),
    "missing": lambda file: file.unlink(),
}
FILES = [
    "keys/org1/ca.org1.pem",
    "keys/org1/gateway.pem",
    "keys/org1/server.pem",
    "keys/org3/gateway.pem",
    "keys/org3/client-1.pem",
    "journal.jsonl",
    "addresses.sqlite",
    "memory/client-0/00000002.pickle",
    "noise.secret",
]


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    code = write(tmp_path_factory.mktemp("code") / "counting.py", COUNTING)
    return SMALL | {"rounds": 3, "attacks": [{"name": f"{code}:Counting", "clients": ["client-0"]}]}


@pytest.fixture(scope="module")
def scenario(counting):
    noise = {"name": "server-dp", "noise_multiplier": 0.001}
    return counting | {"defenses": [noise], "metrics": [f"{ROOT / 'tests/support/killing.py'}:Nothing"]}


@pytest.fixture(scope="module")
def killed(tmp_path_factory, scenario):
    """It was killed in round 3, and SQLite has since moved its log into addresses.sqlite."""
    folder = tmp_path_factory.mktemp("killed") / "run"
    trap = ("fedwitness.experiment.metrics_table", "append_csv", "after", "'round': 2", 1)
    command = [*COMMAND, "run", write(folder.with_suffix(".yaml"), json.dumps(scenario)), "--out", folder]
    done = warm.run(command, env=os.environ | {"KILL_AT": json.dumps(trap)}, start_new_session=True)
    assert done.returncode == -signal.SIGKILL
    with write_lock(folder, 60), closing(KeyValues(folder / "private/addresses.sqlite")):
        return folder


@pytest.fixture
def folder(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "run")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.parent.name != "ledger"}


def assert_refused(folder, file):
    before = contents(folder)
    with pytest.raises(fedwitness.InputError) as refusal:
        fedwitness.resume(folder)
    assert str(file) in str(refusal.value) and "fedwitness resume" not in str(refusal.value)
    assert contents(folder) == before


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_resume_names_the_file(folder, name, damage):
    DAMAGE[damage](file := folder / "private" / name)
    assert_refused(folder, file)


@pytest.mark.parametrize(("name", "named"), [("keys", ""), ("memory", ""), ("memory/client-0", "00000002.pickle")])
def test_a_lost_folder_is_not_made_anew(folder, name, named):
    shutil.rmtree(lost := folder / "private" / name)
    assert_refused(folder, lost / named)


@pytest.mark.parametrize("name", FILES[:5])
def test_the_key_of_another_run_is_refused(folder, clean_run, name):
    assert_refused(folder, shutil.copy(clean_run.folder / "private" / name, folder / "private" / name))


def test_one_changed_bit_of_a_memory_is_found(folder):
    file = folder / "private/memory/client-0/00000002.pickle"
    file.write_bytes(file.read_bytes().replace(b"K\x02", b"K\x03", 1))
    assert_refused(folder, file)


def test_with_the_file_put_back_the_run_goes_on(folder, scenario, tmp_path):
    kept = (file := folder / "private/start.json").read_bytes()
    DAMAGE["cut"](file)
    assert_refused(folder, file)
    file.write_bytes(kept)
    assert fedwitness.resume(folder).final_model == fedwitness.run(scenario, tmp_path / "unbroken").final_model


def test_a_restart_names_the_file_and_makes_no_folder(counting, tmp_path):
    parent = fedwitness.run(counting, tmp_path / "parent").folder
    for name, damage in ("keys/org2/client-0.pem", "cut"), ("memory/client-0/00000002.pickle", "missing"):
        kept = (file := parent / "private" / name).read_bytes()
        DAMAGE[damage](file)
        said = cli("debug", parent, "--scenario", parent / "scenario.yaml", "-c", "goto 2", "-c", "restart", code=2)
        assert str(file) in said.stderr.replace("\n", "") and os.listdir(tmp_path) == ["parent"]
        file.write_bytes(kept)
