"""What other people's networks have: a long history, an orderer with limits, names of their own, older chaincode."""

import json
import sys
import uuid
from contextlib import closing
from dataclasses import replace

import pytest
from fabric_protos.common import common_pb2
from fabric_protos.orderer import configuration_pb2

import fedwitness
from fedwitness.ledger_gateway.client import Gateway, GatewayClient, GatewayError
from fedwitness.ledger_gateway.fabric import peers as peers_module
from fedwitness.ledger_gateway.fabric.ledger import FabricLedger
from fedwitness.ledger_gateway.fabric.messages import Proposal, packed, signed_envelope
from fedwitness.ledger_gateway.fabric.peer import FabricError, Peer
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback
from fedwitness.network.fabric.administration import Administration, bring_up
from fedwitness.network.fabric.plan import CHANNEL, free_port
from fedwitness.network.fabric.processes import stop_all
from fedwitness.runs.channels import connections_of, open_peers
from tests.support.fabric import running_network
from tests.support.history import TENSORS, History
from tests.support.running import cli, wait_until

MAX_BYTES = 50_000
# The service of the first release ignored the arguments of ledgerInfo.
OLDER_SERVICE = """
import pathlib, sys
from fedwitness.network.fabric import service

def invoke(call, invoke=service.invoke):
    if call.arguments[0] == b"ledgerInfo":
        del call.arguments[1:]
    return invoke(call)

service.invoke = invoke
service.start_service(pathlib.Path(sys.argv[1]))[0].wait_for_termination()
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    def limit(channel):
        size = configuration_pb2.BatchSize(
            max_message_count=10, absolute_max_bytes=MAX_BYTES, preferred_max_bytes=MAX_BYTES
        )
        channel.groups["Orderer"].values["BatchSize"].value = packed(size)

    with running_network(tmp_path_factory.mktemp("foreign"), 2, configure=limit) as running:
        yield running


@pytest.fixture
def connection(network):
    return network.folder.connection(network.folder.plan.organisations[0])


def test_events_are_found_past_a_history_that_outlasts_a_stream(network, connection, consortium, tmp_path, monkeypatch):
    with closing(Administration(network.folder)) as admin:
        for _ in range(40):
            filler = common_pb2.Envelope(payload=bytes(MAX_BYTES // 2))
            admin.broadcast(
                signed_envelope(admin.peers["org1"].signer, common_pb2.ENDORSER_TRANSACTION, CHANNEL, filler)
            )
    monkeypatch.setattr(peers_module, "_STREAM_SECONDS", 0.001)  # Too short even for one block.
    with closing(FabricLedger(connection)) as ledger:
        history = History(ledger, consortium, tmp_path, uuid.uuid4().hex)
        receipt = history.send("server", "taskCreate", history.task_fields())
    with closing(FabricLedger(connection)) as ledger, closing(peers_module.Peers(connection)) as peers:
        ledger.catch_up()
        assert ledger.last_block == receipt.block > 40
        assert [e["fields"]["task_id"] for e in ledger.committed_after(receipt.block - 1)[0]] == [history.task_id]
        assert [block.header.number for block in peers.blocks_so_far()] == list(range(receipt.block + 1))


def test_an_orderers_refusal_is_final_and_says_why(connection, consortium, tmp_path, connections, monkeypatch):
    submitted, submit = [], Peer.submit
    monkeypatch.setattr(Peer, "submit", lambda *arguments: (submitted.append(1), submit(*arguments)))
    listener, key = listen_on_loopback(), consortium.gateway.identity.public_key
    with (
        closing(FabricLedger(connection)) as ledger,
        gateway_server(listener, ledger, consortium.gateway, consortium.roots),
    ):
        fields = History(ledger, consortium, tmp_path, "large").task_fields()
        fields["model"]["tensors"] = [TENSORS[0] | {"name": f"w{n}"} for n in range(500)]
        gateway = Gateway(address_of(listener), key, ledger.ledger_id, consortium.roots)
        with pytest.raises(
            GatewayError, match=f"nothing was written: the orderer refused.*{MAX_BYTES} bytes"
        ) as caught:
            GatewayClient(gateway, consortium.server, connections).submit("taskCreate", fields)
    # A deployed node would try any subclass again for ever.
    assert (type(caught.value), len(submitted)) == (GatewayError, 1)


def connection_file(network, path, **settings):
    folder = network.folder.path
    common = {"tls_roots": f"{folder}/tls-roots.pem", "msp": f"{folder}/org1/gateway/msp", "msp_id": "org1"}
    path.write_text(json.dumps(common | {"channel": CHANNEL, "chaincode": "fedwitness"} | settings))
    return path


def test_each_peer_is_checked_against_its_own_tls_name(network, connection, tmp_path):
    def newest_block(**settings):
        with open_peers(*connections_of(connection_file(network, tmp_path / "mine.yaml", **settings))) as peers:
            return peers.newest_block()

    dead, live = f"127.0.0.1:{free_port()}", connection.peers[1]
    alias = live.replace("127.0.0.1", "localhost")
    assert newest_block(peers=alias, tls_name="127.0.0.1") > 0
    assert newest_block(peers=[dead, live], tls_name="peer0.a.example.com") > 0
    assert newest_block(peers=[dead, alias], tls_name={dead: "peer0.a.example.com", alias: "127.0.0.1"}) > 0
    with pytest.raises(fedwitness.InputError, match=f"tls_name: '{alias}' is not one of the peers"):
        newest_block(peers=live, tls_name={alias: "127.0.0.1"})


def test_an_older_chaincode_is_named_before_anything_is_written(network, connection, run, tmp_path):
    def answers():
        with closing(Administration(network.folder)) as admin:
            peer = admin.peers["org2"]
            try:
                return peer.process(Proposal.new(peer.signer, CHANNEL, connection.chaincode, [b"ledgerInfo"]))
            except FabricError:
                return None

    service = network.node["chaincode.org2"]
    stop_all([service], graceful=False)
    replace(service, command=[sys.executable, "-c", OLDER_SERVICE, str(service.folder)]).start(network.group)
    wait_until(answers)
    with pytest.raises(fedwitness.InputError, match=f"peer at {connection.peers[1]} runs an older release"):
        run(ledger={"name": "fabric", "network": network.folder.path})
    own_peer_alone = connection_file(network, tmp_path / "mine.yaml", peers=connection.peers[0])
    with pytest.raises(fedwitness.InputError, match="one of the endorsing organisations runs an older release"):
        run(ledger={"name": "fabric", "network": own_peer_alone})
    assert list(tmp_path.iterdir()) == [own_peer_alone]
    assert "runs an older release" in cli("network", "up", "--dir", network.folder.path, code=2).stderr
    stop_all([service], graceful=False)
    bring_up(network.folder, network.group)
