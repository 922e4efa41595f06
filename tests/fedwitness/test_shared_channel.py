"""On a shared Fabric channel, evidence and silos get only their own consortium's transactions."""

import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
from fabric_protos.common import common_pb2
from fabric_protos.orderer import configuration_pb2
from fabric_protos.peer.lifecycle import lifecycle_pb2

import fedwitness
from fedwitness.auditing.continuity import advance_checkpoint
from fedwitness.ledger_gateway.fabric.block_files import Manifest, take_checkpoint
from fedwitness.ledger_gateway.fabric.export import BlockExport
from fedwitness.ledger_gateway.fabric.ledger import FabricLedger
from fedwitness.ledger_gateway.fabric.messages import Proposal, packed
from fedwitness.ledger_gateway.fabric.redaction import flags_of, is_partial
from fedwitness.network.fabric.administration import Administration
from fedwitness.network.fabric.plan import CHAINCODE, CHANNEL
from fedwitness.runs.folder import RunFolder
from tests.support.fabric import editing_block, read_block, running_network
from tests.support.history import History
from tests.support.own_audit import Hosts
from tests.support.running import ROOT, read_json

STORED = ROOT / "tests" / "fixtures" / "fabric-1"


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def verdict(folder, checkpoint=None):
    report = fedwitness.audit(folder, checkpoint)
    return report.verdict, [one.code for one in (*report.findings, *report.unchecked) if one.kind != "suspicion"][:1]


def blank(folder, number):
    with editing_block(folder, number) as block:
        block.data.data[:] = [b""]
        block.metadata.metadata[common_pb2.TRANSACTIONS_FILTER] = b"\xfe"


@pytest.fixture
def stored(tmp_path):
    """A channel that also carried `other-task`, with the checkpoint of an earlier release and with today's."""
    run = shutil.copytree(STORED, tmp_path / "run")
    old = shutil.copy(run / "checkpoint.json", tmp_path / "old.json")
    assert advance_checkpoint(RunFolder(run)).format == 2
    evidence = fedwitness.evidence(run, tmp_path / "evidence", with_local_models=True).folder
    return SimpleNamespace(
        run=run, old=old, kept=run / "checkpoint.json", evidence=evidence, at=read_json(run / "blocks.json")
    )


def test_evidence_has_nothing_of_another_task_and_gives_the_same_findings(stored):
    assert b"other-task" in all_bytes(stored.run) and b"other-task" not in all_bytes(stored.evidence)
    whole, partial = (fedwitness.audit(folder, stored.kept) for folder in (stored.run, stored.evidence))
    assert (partial.verdict, partial.anchored_through) == ("valid", stored.at["last"])
    assert partial.findings == whole.findings and partial.notes[-1].code == "shared-channel"
    assert read_json(stored.evidence / "checkpoint.json") == read_json(stored.kept)


def test_a_checkpoint_of_an_earlier_release_vouches_only_for_whole_blocks(stored):
    assert verdict(stored.run, stored.old) == ("valid", [])
    assert verdict(stored.evidence, stored.old) == ("incomplete", ["weak-checkpoint"])


def test_no_transaction_of_the_task_can_be_taken_out_unseen(stored, tmp_path):
    unseen = set()
    for number in range(1, stored.at["last"] + 1):
        if not is_partial(read_block(stored.evidence, number)):
            blank(copy := shutil.copytree(stored.evidence, tmp_path / str(number)), number)
            assert verdict(copy, stored.kept)[0] == "invalid", number
            unseen |= {number} if verdict(copy)[0] == "valid" else set()
    # Without a checkpoint: only what had no effect, and the end, as with a cut tail.
    voided = {stored.at[name] for name in ("forged", "one-endorser-twice", "replayed", "retried", "late")}
    assert unseen == {*voided, stored.at["last"]}


def test_a_whole_export_may_not_have_a_partial_block(stored):
    blank(stored.run, stored.at["late"])
    assert verdict(stored.run) == ("invalid", ["block-content"])


def slow_batches(channel):
    channel.groups["Orderer"].values["BatchTimeout"].value = packed(configuration_pb2.BatchTimeout(timeout="80ms"))


def test_a_block_that_two_consortia_share_reaches_a_silo_and_an_auditor_in_part(consortium, tmp_path):
    run, silo = tmp_path / "gateway", tmp_path / "silo"
    with running_network(tmp_path / "network", configure=slow_batches) as network:
        connection = network.folder.connection(network.folder.plan.organisations[0])
        run.mkdir()
        with (
            closing(FabricLedger(connection)) as ledger,
            closing(Administration(network.folder)) as admin,
            closing(BlockExport(connection, run / "ledger", Manifest(chaincode=CHAINCODE, task_id="ours"))) as export,
        ):
            theirs = History(ledger, consortium, tmp_path / "nodes", "secret-trial").start(rounds=1)
            ours = History(ledger, consortium, run / "nodes", "ours").start(rounds=1)
            peers, transactions = list(admin.peers.values()), []
            another = admin._definition(1) | {"name": "secret-chaincode"}
            for member in network.folder.plan.organisations:
                admin._approve(member, another)
            admin._transact(peers, b"CommitChaincodeDefinition", lifecycle_pb2.CommitChaincodeDefinitionArgs(**another))
            for history, node in (theirs, "client-0"), (ours, "client-0"), (theirs, "client-1"):
                envelope = history.seal(node, "metadataPublish", history.local_fields(node))
                arguments = [b"metadataPublish", json.dumps(envelope).encode()]
                proposal = Proposal.new(peers[0].signer, CHANNEL, CHAINCODE, arguments)
                transactions.append(proposal.transaction(peers[0].signer, [p.process(proposal) for p in peers[:2]]))
            shared = peers[0].last_block() + 1
            for transaction in transactions:
                admin.broadcast(transaction)
            export.wait_for(shared)
            ours.play_to_the_end()
            History(ledger, consortium, run / "nodes", "ours.2").start(rounds=1).play_to_the_end()
            export.wait_for(ledger.last_block)
            with Hosts(run, ledger, consortium, "ours") as hosts:
                hosts.audit_all(silo)

    (kept := run / "checkpoint.json").write_text(take_checkpoint(run / "ledger").model_dump_json())
    evidence = fedwitness.evidence(run, tmp_path / "evidence", with_local_models=True).folder
    assert b"secret-trial" in all_bytes(run) and b"secret-chaincode" in all_bytes(run)
    for folder in silo, evidence:
        assert b"secret-" not in all_bytes(folder) and read_json(folder / "checkpoint.json") == read_json(kept)
    assert verdict(silo, kept) == ("incomplete", ["left-out"])
    report = fedwitness.audit(evidence, kept)
    assert (report.verdict, report.tasks, report.checked["rounds"]) == ("valid", ["ours", "ours.2"], 2)
    if len(read_block(run, shared).data.data) < 2:
        pytest.skip("the orderer gave each transaction its own block")
    assert flags_of(read_block(evidence, shared)) == b"\xfe\x00\xfe"
