"""A gateway goes on only with the whole of its ledger, and keeps the checkpoint that shows a loss.

A role names a damaged file in its private/.
"""

import shutil
from contextlib import closing

import pytest

import fedwitness
from fedwitness.deployment.config import ServerConfig
from fedwitness.deployment.owner import Owner
from fedwitness.ledger_gateway.embedded.ledger import create_ledger
from fedwitness.ledger_gateway.embedded.rewriting import rewrite_ledger
from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.stored_ledger import current_checkpoint
from tests.support.history import sql
from tests.support.running import cli, read_json, wait_until
from tests.support.silos import Consortium, Silo

SHARE = {"name": "mnist-sample", "samples_per_client": 64}


def train_and_kill_the_gateway(consortium, **gateway_keys):
    consortium.node_keys["secure_aggregation"] = False
    gateway, server = consortium.gateway.configure(**gateway_keys), consortium.serving(rounds=2, clients={"count": 1})
    consortium.start_with(consortium.client("one", data=SHARE))
    server.ends()
    wait_until(lambda: checkpoint_of(gateway) == current_checkpoint(RunFolder(gateway.state)).model_dump())
    gateway.kill()


def checkpoint_of(gateway):
    return read_json(gateway.state / "checkpoint.json")


def refusal(gateway):
    before = checkpoint_of(gateway)
    said = cli("serve", "gateway", gateway.config, code=1).stderr
    assert checkpoint_of(gateway) == before and "serving" not in said
    return said


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with closing(Consortium(tmp_path_factory.mktemp("silos"))) as consortium:
        train_and_kill_the_gateway(consortium)
    return consortium


@pytest.fixture
def gateway(finished, tmp_path):
    folder = shutil.copytree(finished.gateway.folder, tmp_path / "gateway", ignore=shutil.ignore_patterns("log"))
    yield (silo := Silo(folder, "gateway", None, None))
    silo.kill()


def writer_of(state):
    return Signer(state / "private/keys/gateway/identity.pem")


def cut(state):
    sql(state, "DELETE FROM blocks WHERE number > 6")


def replace_by_another(state):
    shutil.rmtree(state / "ledger")
    create_ledger(state / "ledger", writer := writer_of(state), TrustRoots([writer.identity.certificate]))


def sign_anew(state):
    rewrite_ledger(state / "ledger", writer_of(state), lambda e: [e[0], e[2], e[1], *e[3:]])


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (cut, "has 10 blocks and the ledger 7: its tail was cut"),
        (lambda state: shutil.rmtree(state / "ledger"), "had a ledger, and it is gone"),
        (sign_anew, "it was rewritten"),
        (replace_by_another, "is not the ledger that was written here"),
    ],
)
def test_a_killed_gateway_refuses_a_ledger_that_lost_blocks(gateway, spoil, said):
    spoil(gateway.state)
    assert said in refusal(gateway)


def test_a_gateway_goes_on_from_a_ledger_that_is_ahead_of_its_checkpoint(gateway, tmp_path):
    whole = checkpoint_of(gateway)
    cut(shutil.copytree(gateway.state, tmp_path / "earlier"))
    (gateway.state / "checkpoint.json").write_text(
        current_checkpoint(RunFolder(tmp_path / "earlier")).model_dump_json()
    )
    gateway.start().says("serving")
    assert checkpoint_of(gateway) == whole


def test_a_cut_under_a_running_gateway_stays_on_record(gateway):
    gateway.start().says("serving")
    cut(gateway.state)
    gateway.process.terminate()
    gateway.ends(1)
    report = fedwitness.audit(gateway.state, gateway.state / "checkpoint.json")
    assert [finding.code for finding in report.findings] == ["checkpoint-height"]


def test_a_node_waits_out_a_gateway_whose_whole_folder_is_an_old_backup(finished, gateway):
    cut(gateway.state)
    (gateway.state / "checkpoint.json").unlink()
    gateway.start().says("serving")
    with closing(finished):
        finished.server.start().says("its ledger ends at block 6, and this node's last record is in block 9")
        assert sql(gateway.state, "SELECT max(number) FROM blocks") == [(6,)]
        gateway.kill()
        finished.gateway.start()
        finished.server.ends()


def test_on_fabric(fabric, tmp_path):
    with closing(Consortium(tmp_path)) as consortium:
        train_and_kill_the_gateway(
            consortium, ledger={"name": "fabric", "network": str(fabric.path / "org1/connection.yaml")}
        )
        gateway = consortium.gateway
        last = max(gateway.state.glob("ledger/blocks/*.block"))
        last.rename(tmp_path / last.name)
        assert "its tail was cut" in refusal(gateway)
        (tmp_path / last.name).rename(last)
        gateway.start().says("serving", times=2)
        gateway.kill()
        shutil.rmtree(gateway.state / "ledger")
        assert "it is gone" in refusal(gateway)


@pytest.mark.parametrize("name", ["keys/gateway/key.pem", "addresses.sqlite"])
def test_a_gateway_names_a_damaged_private_file(gateway, name):
    for log in gateway.state.glob("private/addresses.sqlite-*"):
        log.unlink()
    (gateway.state / "private" / name).write_bytes(b"\xff" * 4096)
    assert f"{name} is missing or damaged" in cli("serve", "gateway", gateway.config, code=2).stderr


@pytest.mark.parametrize("name", ["authority.pem", "server.pem", "task", "members/one.crt"])
def test_an_owner_names_a_damaged_private_file(finished, tmp_path, name):
    folder = shutil.copytree(finished.server.folder, tmp_path / "server")
    (folder / "state/private/owner" / name).write_bytes(b"")
    with pytest.raises(fedwitness.InputError, match=f"{name} is missing or damaged"):
        Owner(ServerConfig.read(folder / "config.yaml")).members()
