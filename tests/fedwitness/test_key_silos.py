"""Real roles whose keys and addresses change while they train."""

import json
import shutil
from contextlib import closing

import pytest

import fedwitness
from fedwitness.chaincode.refusal import Refusal
from fedwitness.deployment.admission import Enrolment
from fedwitness.deployment.config import ClientConfig
from fedwitness.deployment.connections import exchange_of
from fedwitness.deployment.enrolment import Admission
from fedwitness.fl_nodes.exchange.routes import Remote
from fedwitness.fl_nodes.exchange.store import file_digest
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway.client import Gateway, GatewayClient
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.network.fabric.plan import free_port
from tests.support.running import cli, read_json, wait_until
from tests.support.silos import Consortium

SHARE = {"name": "mnist-sample", "samples_per_client": 200}


def reconfigure(silo, **changes):
    silo.address = changes.get("address", silo.address)
    return silo.configure(**read_json(silo.config) | changes)


def replace_key(consortium, silo):
    asked = cli("silo", "request", silo.role, silo.config, "--new-key").stdout
    return (
        asked + cli("silo", "admit", consortium.server.config, silo.folder / f"{silo.name}.request", "--replace").stdout
    )


def test_keys_and_addresses_change_in_a_task_that_reaches_the_model_of_one_run(tmp_path, run, connections):
    with closing(Consortium(tmp_path / "silos", stay=True)) as consortium:
        gateway, server = consortium.gateway.configure(), consortium.serving(rounds=12)
        north, south = (consortium.client(f"client-{n}", data=SHARE, share={"number": n, "of": 2}) for n in range(2))
        reconfigure(south, peers=[Enrolment(ClientConfig.read(north.config)).fingerprint])
        consortium.start_with(north, south)
        wait_until(consortium.rounds, 180)
        south.kill()  # It holds the round open.
        own_keys = north.state / "private" / "keys" / north.name
        stolen = Signer(shutil.copy(own_keys / "identity.pem", tmp_path / "stolen.pem"))
        admission = Admission.read(own_keys / "admission.json")
        as_thief = GatewayClient(Gateway(gateway.address, None, "", admission.roots), stolen, connections)
        fetch = exchange_of(ClientConfig.read(north.config), admission.roots, 10).download
        at_server = Remote("server", admission.server_key, server.address)
        assert as_thief.call("taskGet", task_id=admission.task_id) and list(fetch(stolen, at_server, "/here/2", 1))

        assert "with its consent" in replace_key(consortium, north)
        north.says("it restarts with the new admission")
        server.says("Both keys signed")
        with pytest.raises(Refusal, match="retired this key"):
            as_thief.call("taskGet", task_id=admission.task_id)
        with pytest.raises(UnusableModel, match="403"):
            list(fetch(stolen, at_server, "/here/2", 1))

        server.kill()
        (south.state / "private" / "keys" / south.name / "key.pem").unlink()
        assert "That is on the ledger" in cli("silo", "revoke", server.config, south.name).stdout
        assert "without its consent" in replace_key(consortium, south)
        assert len(consortium.rounds()) < 12
        for silo in server, south:
            reconfigure(silo, address=f"127.0.0.1:{free_port()}").start()
        server.says("It stays.")
        simulated = run(rounds=12, clients={"count": 2}, secure_aggregation=True, report=False)
        assert {file_digest(silo.state / "final.safetensors") for silo in (north, south)} == {simulated.final_model}

        # Between two tasks, and with the server at another address than the admissions have.
        replace_key(consortium, south)
        reconfigure(server, rounds=1)
        cli("silo", "next", server.config)
        server.says("It stays.", 2)
        assert consortium.rounds()[-1]["included"] == "2"
        report = consortium.audit()
        assert (report.verdict, report.findings) == ("valid", [])
        notes = [(note.code, note.node_id) for note in report.notes if note.task_id == admission.task_id]
        assert sorted(note for note in notes if note[0].endswith("-changed")) == [
            ("address-changed", south.name),
            ("address-changed", "server"),
            ("key-changed", north.name),
            *[("key-changed", south.name)] * 3,
        ]
        history = {m["name"]: m["history"] for m in json.loads(cli("silo", "members", server.config, "--json").stdout)}
        assert [(bool(c["new_fingerprint"]), c["consent"]) for c in history[south.name]] == [
            (False, False),
            (True, False),
            (True, True),
        ]
        disclosure = fedwitness.disclose(north.state, north.name, tmp_path / "disclosure")
        assert fedwitness.audit(consortium.folder / "evidence", disclosures=[disclosure]).cleared == [north.name]
        assert "the ledger ends" in cli("silo", "remove", server.config, "gateway", code=2).stderr


def test_on_fabric_a_gateway_gets_a_new_key_and_another_is_removed(tmp_path, fabric):
    with closing(Consortium(tmp_path)) as consortium:
        kept, removed = consortium.gateway, consortium.add("gateway", "other")
        for gateway, organisation in (kept, "org1"), (removed, "org2"):
            gateway.configure(ledger={"name": "fabric", "network": str(fabric.path / organisation / "connection.yaml")})
        server = consortium.serving(rounds=6)
        north, south = (consortium.client(f"client-{n}", data=SHARE, share={"number": n, "of": 2}) for n in range(2))
        reconfigure(south, gateway=removed.address)
        consortium.start_with(removed, north, south)
        wait_until(consortium.rounds, 180)
        cli("silo", "remove", server.config, removed.name)
        removed.ends(2)
        south.kill()
        replace_key(consortium, kept)
        kept.says("serving", 2)
        assert len(consortium.rounds()) < 6
        reconfigure(south, gateway=kept.address).start()
        for silo in north, south, server:
            silo.ends()
        assert [row["included"] for row in consortium.rounds()] == ["2"] * 6
        report = consortium.audit()
        assert (report.verdict, report.findings) == ("valid", [])
        assert sorted((note.code, note.node_id) for note in report.notes if note.code.endswith("-changed")) == [
            ("address-changed", south.name),
            *(("key-changed", silo.name) for silo in (kept, removed)),
        ]
