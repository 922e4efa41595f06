"""Real Fabric networks, and the misbehaviour that an organisation on one is capable of."""

import hashlib
import json
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from fabric_protos.common import common_pb2, configtx_pb2

from fedwitness.ledger_gateway.fabric.block_files import Manifest, block_path, take_checkpoint
from fedwitness.ledger_gateway.fabric.export import BlockExport
from fedwitness.ledger_gateway.fabric.ledger import FabricLedger
from fedwitness.ledger_gateway.fabric.messages import Proposal, packed
from fedwitness.network.fabric.administration import Administration, bring_up
from fedwitness.network.fabric.basics import BadNetwork
from fedwitness.network.fabric.folder import NetworkFolder
from fedwitness.network.fabric.plan import CHAINCODE, CHANNEL
from fedwitness.network.fabric.processes import stop_all, temporary_process_group
from fedwitness.network.fabric.programs import find_programs
from tests.support.history import History, model


def programs_or_skip():
    try:
        return find_programs()
    except BadNetwork:
        pytest.skip("Fabric's programs peer and orderer are not installed")


@contextmanager
def running_network(path, organisations=3, orderers=1, configure=None):
    """`configure` edits the channel's first configuration in place."""
    folder = NetworkFolder.create(path, programs_or_skip(), organisations, orderers)
    if configure:
        _edit_genesis(folder.genesis, configure)
    with temporary_process_group() as group:
        try:
            bring_up(folder, group)
            yield SimpleNamespace(folder=folder, group=group, node={node.name: node for node in folder.nodes})
        finally:
            folder.reload()
            stop_all(folder.nodes, graceful=False)
            folder.remove_ledgers()


def _edit_genesis(path, configure):
    block = common_pb2.Block.FromString(path.read_bytes())
    payload = common_pb2.Payload.FromString(common_pb2.Envelope.FromString(block.data.data[0]).payload)
    config = configtx_pb2.ConfigEnvelope.FromString(payload.data)
    configure(config.config.channel_group)
    payload.data = packed(config)
    block.data.data[0] = packed(common_pb2.Envelope(payload=packed(payload)))
    block.header.data_hash = hashlib.sha256(block.data.data[0]).digest()
    path.write_bytes(packed(block))


def read_block(run, number):
    return common_pb2.Block.FromString(block_path(run / "ledger", number).read_bytes())


@contextmanager
def editing_block(run, number):
    block = read_block(run, number)
    yield block
    block_path(run / "ledger", number).write_bytes(packed(block))


def record_eventful_history(network, consortium, run):
    """Two honest rounds, amid all that can go wrong on a channel. Writes a run folder and `blocks.json`."""
    folder, blocks = network.folder, {}
    connection = folder.connection(folder.plan.organisations[0])
    with closing(FabricLedger(connection)) as ledger, closing(Administration(folder)) as admin:
        peers = list(admin.peers.values())
        history = History(ledger, consortium, run / "nodes").start()
        blocks["opening"] = ledger.last_block

        def endorsed(node, weights=None, by=peers[:2], forge=False):
            envelope = history.seal(node, "metadataPublish", history.local_fields(node, weights))
            arguments = [b"metadataPublish", json.dumps(envelope).encode()]
            proposal = Proposal.new(peers[0].signer, CHANNEL, CHAINCODE, arguments)
            for peer in by:
                next(peer.blocks(ledger.last_block, ledger.last_block, 30))
            responses = [peer.process(proposal) for peer in by]
            if forge:  # org1 signs in org2's name.
                forged = responses[1].endorsement
                forged.signature = peers[0].signer.sign(responses[1].payload + forged.endorser)
            return proposal.transaction(peers[0].signer, responses)

        def order(name, transaction):
            blocks[name] = peers[0].last_block() + 1
            admin.broadcast(transaction)
            next(peers[0].blocks(blocks[name], blocks[name], 30))

        order("forged", endorsed("client-0", model(66), forge=True))
        order("one-endorser-twice", endorsed("client-0", model(67), by=[peers[0], peers[0]]))
        first, retry, late = endorsed("client-0"), endorsed("client-0"), endorsed("client-2")
        order("local", first)
        order("replayed", first)
        order("retried", retry)
        history.publish_local("client-0")
        history.publish_local("client-1")
        order("resent", endorsed("client-0"))
        history.publish_global(excluded={"client-2": "absent"})
        order("late", late)

        other = History(ledger, consortium, run.parent / "other-nodes", "other-task").start(first=model(1))
        other.publish_global(model(5), dict.fromkeys(other.opening["cohort"], "absent"))  # A cheat, elsewhere.
        blocks["admission"] = peers[0].last_block() + 1
        folder.add_organisation("org4")
        bring_up(folder, network.group)
        history.play_to_the_end()
        blocks["last"] = ledger.last_block

        with closing(BlockExport(connection, run / "ledger", Manifest(chaincode=CHAINCODE, task_id="task"))) as export:
            export.wait_for(ledger.last_block)
    (run / "checkpoint.json").write_text(take_checkpoint(run / "ledger").model_dump_json(indent=2) + "\n")
    (run / "blocks.json").write_text(json.dumps(blocks, indent=2) + "\n")
