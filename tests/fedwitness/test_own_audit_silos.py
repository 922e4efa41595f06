"""Real silos that audit as they go: their folders stand alone, and they stop a server that cheats."""

import json
from contextlib import closing

import pytest

import fedwitness
from fedwitness.auditing.silo_audit import SiloAudit
from fedwitness.runs.folder import RunFolder
from tests.support import warm
from tests.support.running import COMMAND, read_json, write
from tests.support.silos import Consortium

SHARE = {"name": "mnist-sample", "samples_per_client": 60}


@pytest.fixture
def silos(tmp_path):
    with closing(Consortium(tmp_path)) as consortium:
        consortium.gateway.configure()
        yield consortium


def three_clients(silos, **keys):
    return [
        silos.client(name, data=SHARE, share={"number": n, "of": 3}, **keys.get(name, {}))
        for n, name in enumerate(("north", "south", "west"))
    ]


def test_each_folder_audits_as_valid_alone_despite_sampling_a_kill_and_a_shared_folder(silos, tmp_path):
    silos.serving(rounds=5, clients={"count": 3, "per_round": 2})
    shared = {"folder": str(tmp_path / "shared")}
    north, *_ = clients = three_clients(silos, south=shared, west=shared)
    silos.start_with(*clients)
    silos.server.says("round 2")
    north.kill()
    north.start()
    for silo in *clients, silos.server:
        silo.ends()

    kept = silos.gateway.state / "checkpoint.json"
    silos.run_folder()
    for folder in north.state, tmp_path / "shared", silos.server.state:
        report = fedwitness.audit(folder, kept)
        assert (report.verdict, report.checked["rounds"]) == ("valid", 5)
        assert read_json(folder / "checkpoint.json") == read_json(kept)
    own = SiloAudit.all_in(RunFolder(tmp_path / "shared"))
    assert {name: (one.round_id, one.unchecked) for name, one in own.items()} == {"south": (5, {}), "west": (5, {})}

    records = fedwitness.ledger(north.state, phases=True)
    public = {record["sha256"] for record in records if record["node_id"] == "server" and "sha256" in record}
    assert {path.stem for path in north.state.glob("nodes/server/models/*.safetensors")} == public
    assert sorted(path.name for path in (north.state / "nodes").iterdir()) == ["north", "server"]


def test_silos_stop_before_they_answer_a_false_model_and_refuse_again(silos, tmp_path):
    server = silos.serving(rounds=5, clients={"count": 3})
    attacks = write(tmp_path / "attacks.yaml", json.dumps({"attacks": [{"name": "replace-global", "from_round": 2}]}))
    north, *_ = clients = three_clients(silos)
    silos.enrol(silos.gateway, *clients)
    with (server.folder / "log").open("a") as log:
        command = [*COMMAND, "serve", "server", server.config, "--attacks", attacks]
        server.process = warm.popen(command, warm.SILO_MODULES, stdout=log, stderr=log)
    for silo in silos.gateway, *clients:
        silo.start()
    for client in clients:
        client.ends(1)
        assert "it stops on a proof against server (wrong-aggregate, round 2" in client.log

    (proof,) = fedwitness.audit(north.state, north.state / "checkpoint.json").findings
    assert (proof.code, proof.node_id, proof.round_id) == ("wrong-aggregate", "server", 2)
    assert SiloAudit.all_in(RunFolder(north.state))["north"].findings == [proof]
    assert [record["node_id"] for record in fedwitness.ledger(silos.gateway.state, 3, phases=True)] == ["server"]
    fedwitness.evidence(north.state, tmp_path / "evidence")
    assert fedwitness.audit(tmp_path / "evidence").findings == [proof]

    silos.gateway.kill()
    north.start().ends(1)
    assert "It found that in an earlier start" in north.log and not (north.state / "final.safetensors").exists()
