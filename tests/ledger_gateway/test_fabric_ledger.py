"""The Fabric back end on a real network: concurrency, privacy, and what breaks."""

import json
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from fabric_protos.common import common_pb2
from fabric_protos.peer import transaction_pb2

from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.client import Gateway, GatewayClient, GatewayError, NothingWritten
from fedwitness.ledger_gateway.fabric import peer as peer_module
from fedwitness.ledger_gateway.fabric.block_files import Manifest
from fedwitness.ledger_gateway.fabric.ledger import FabricLedger
from fedwitness.ledger_gateway.fabric.messages import Proposal, packed, signed_payload
from fedwitness.ledger_gateway.fabric.peers import Peers
from fedwitness.ledger_gateway.fabric.verification.chain import verified_blocks
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback
from fedwitness.network.consortium import open_consortium
from fedwitness.network.fabric.administration import Administration
from fedwitness.network.fabric.plan import CHAINCODE, CHANNEL
from fedwitness.network.fabric.processes import stop_all
from tests.support.fabric import running_network
from tests.support.history import ADDRESS, History, member
from tests.support.running import wait_until


@pytest.fixture
def ledger_of():
    with ExitStack() as stack:

        def open_ledger(folder, place, **keywords):
            connection = folder.connection(folder.plan.organisations[place])
            return stack.enter_context(closing(FabricLedger(connection, **keywords)))

        yield open_ledger


@pytest.fixture
def history(fabric_ledger, consortium, tmp_path):
    return History(fabric_ledger, consortium, tmp_path, uuid.uuid4().hex)


@pytest.fixture
def own(tmp_path):
    with running_network(tmp_path / "network") as network:
        yield network


def all_blocks(folder):
    with closing(Peers(folder.connection(folder.plan.organisations[0]))) as peers:
        return list(peers.blocks_so_far())


def test_a_hundred_clients_publish_at_once_with_no_conflict_and_no_loss(fabric, history, consortium, ledger_of):
    clients, ledgers = [f"client-{n}" for n in range(100)], [ledger_of(fabric, place) for place in range(3)]
    rule = {"name": "uniform", "size": 100, "seed": "ab" * 32}
    opened = history.start(
        members=[member(consortium.clients[node]) for node in clients], cohort_rule=rule
    ).ledger.last_block
    wait_until(lambda: all(ledger.last_block >= opened for ledger in ledgers))
    envelopes = [history.seal(node, "metadataPublish", history.local_fields(node)) for node in clients]
    with ThreadPoolExecutor(100) as pool:
        receipts = list(pool.map(lambda n: ledgers[n % 3].submit(envelopes[n]), range(100)))
    wait_until(lambda: history.ledger.last_block >= max(receipt.block for receipt in receipts))
    assert len(history.ask("server", "metadataGet", role="local")["records"]) == 100
    flags = b"".join(block.metadata.metadata[2] for block in all_blocks(fabric)[opened + 1 :])
    assert flags == bytes(100)


def test_the_same_record_from_many_threads_is_applied_once(history):
    envelope = history.start().seal("client-0", "metadataPublish", history.local_fields("client-0"))
    opened = history.ledger.last_block
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(history.ledger.submit, [envelope] * 8))) == 1
    assert history.ledger.committed_after(opened)[0] == [envelope]


def test_an_address_is_private_data_for_the_callers_own_organisation(fabric, history, ledger_of):
    history.start().publish_local("client-0")
    assert not any(ADDRESS.encode() in packed(block) for block in all_blocks(fabric))
    assert history.ask("server", "dataGet", round_id=1, node_id="client-0") == {"address": ADDRESS}
    published, history.ledger = history.ledger.last_block, ledger_of(fabric, 1)
    wait_until(lambda: history.ledger.last_block >= published)
    with pytest.raises(Refusal, match="server did not join through org2"):
        history.ask("server", "dataGet", round_id=1, node_id="client-0")


def test_the_msp_id_is_learned_from_the_peer(fabric):
    connection = replace(fabric.connection(fabric.plan.organisations[1]), msp_id=None)
    with closing(Peers(connection)) as peers:
        assert peers.signer.msp_id == "org2"


def test_a_node_cannot_use_fabric_without_its_gateway(fabric, tmp_path):
    node = open_consortium(tmp_path, ["client-0"], [fabric.authority("org1")]).clients["client-0"]
    connection = fabric.connection(fabric.plan.organisations[0])
    with closing(Peers(connection)) as peers:
        as_the_node = replace(peers.signer, certificate=node.identity.certificate, key=node.key)
    with (
        closing(peer_module.Peer(connection.peers[0], connection, as_the_node)) as peer,
        pytest.raises(peer_module.FabricError, match="access denied"),
    ):
        peer.last_block()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_events_resume_on_another_peer_with_none_lost_or_repeated(own, consortium, tmp_path, ledger_of, number):
    history = History(ledger_of(own.folder, 1), consortium, tmp_path).start()
    os.kill(own.node["peer.org2"].pid, number)
    history.play_to_the_end()
    methods = [envelope["method"] for envelope in history.ledger.committed_after(0)[0]]
    assert methods == ["taskCreate", *["nodeJoin"] * 4, *["metadataPublish"] * 9, "taskFinish"]


def test_errors_tell_refused_from_unavailable_from_unknown(own, consortium, tmp_path, ledger_of, connections):
    history = History(ledger_of(own.folder, 0, retry_seconds=2), consortium, tmp_path).start()
    listener, key = listen_on_loopback(), consortium.gateway.identity.public_key
    gateway = Gateway(address_of(listener), key, history.ledger.ledger_id, consortium.roots)
    line = GatewayClient(gateway, consortium.clients["client-0"], connections)
    fields = {"task_id": "task", "node_id": "client-0"} | history.local_fields("client-0")
    with gateway_server(listener, history.ledger, consortium.gateway, consortium.roots):
        with pytest.raises(Refusal) as refused:
            line.submit("metadataPublish", fields | {"round_id": 2})
        assert refused.value.reason == "future-round"

        stop_all([own.node["orderer1"]], graceful=False)
        with pytest.raises(GatewayError, match="outcome is unknown") as unknown:
            line.submit("metadataPublish", fields)
        assert not isinstance(unknown.value, NothingWritten)

        stop_all([own.node["peer.org2"], own.node["peer.org3"]], graceful=False)
        with pytest.raises(NothingWritten):
            line.submit("metadataPublish", fields)


def test_a_peer_that_answers_but_gets_no_blocks_is_passed_over(own, consortium, tmp_path, ledger_of):
    peer = own.node["peer.org1"]
    stop_all([peer], graceful=False)
    settings = peer.folder / "core.yaml"
    settings.write_text(settings.read_text().replace('"orgLeader": true', '"orgLeader": false'))
    peer.start(own.group)
    history = History(ledger_of(own.folder, 0), consortium, tmp_path).start()
    assert len(all_blocks(own.folder)) == history.ledger.last_block + 1


def test_the_audit_agrees_with_fabric_where_a_submitter_shifts_the_signed_bytes(own, consortium, tmp_path, ledger_of):
    """The proposal's hash is over the action's header and payload joined, so their boundary can be moved."""
    history = History(ledger_of(own.folder, 0), consortium, tmp_path)
    with closing(Administration(own.folder)) as admin:
        peers = list(admin.peers.values())
        for task_id, cut in ("empty-header", 0), ("longer-header", None):
            history.task_id = task_id
            envelope = history.seal("server", "taskCreate", history.task_fields())
            proposal = Proposal.new(peers[0].signer, CHANNEL, CHAINCODE, [b"taskCreate", json.dumps(envelope).encode()])
            payload = common_pb2.Payload.FromString(
                proposal.transaction(peers[0].signer, [peer.process(proposal) for peer in peers]).payload
            )
            transaction = transaction_pb2.Transaction.FromString(payload.data)
            action = transaction.actions[0]
            endorsed = transaction_pb2.ChaincodeActionPayload.FromString(action.payload)
            joined = action.header + endorsed.chaincode_proposal_payload
            action.header, endorsed.chaincode_proposal_payload = joined[:cut], joined[len(joined[:cut]) :]
            action.payload = packed(endorsed)
            payload.data = packed(transaction)
            admin.broadcast(signed_payload(peers[0].signer, packed(payload)))
            assert peers[0].commit_status(proposal.tx_id)[0] == "INVALID_ENDORSER_TRANSACTION"
    verified = list(verified_blocks(all_blocks(own.folder), Manifest(chaincode=CHAINCODE, task_id="none")))
    assert [(len(block.transactions), len(block.rejected)) for block in verified[-2:]] == [(0, 1), (0, 1)]
