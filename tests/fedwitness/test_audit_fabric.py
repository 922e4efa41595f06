"""The audit of Fabric's blocks: always of a stored chain, and of a fresh one where Fabric is installed."""

import hashlib
import shutil
import tempfile
from pathlib import Path

import pytest
from fabric_protos.common import common_pb2, configtx_pb2
from hypothesis import given, settings
from hypothesis import strategies as st

import fedwitness
from fedwitness.ledger_gateway.fabric.block_files import block_path, header_hash
from fedwitness.ledger_gateway.fabric.messages import packed
from fedwitness.ledger_gateway.fabric.verification.channel_config import ChannelConfig, UnauthorisedChange
from fedwitness.ledger_gateway.fabric.verification.transactions import EndorsedTransaction
from tests.support.fabric import editing_block, read_block, record_eventful_history, running_network
from tests.support.running import ROOT, read_json

STORED = ROOT / "tests" / "fixtures" / "fabric-1"
FLAGS = common_pb2.TRANSACTIONS_FILTER


@pytest.fixture(scope="module", params=["stored", "fresh"])
def original(request, tmp_path_factory, consortium):
    if request.param == "stored":
        return STORED
    folder = tmp_path_factory.mktemp("eventful")
    with running_network(folder / "network") as network:
        record_eventful_history(network, consortium, folder / "run")
    return folder / "run"


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def at(original):
    return read_json(original / "blocks.json")


def proofs(run, checkpoint=None):
    found = [finding for finding in fedwitness.audit(run, checkpoint).findings if finding.kind == "proof"]
    assert all(finding.node_id is None for finding in found)
    return [(finding.code, finding.block) for finding in found]


def test_fabric_itself_voided_what_it_should(run, at):
    names = "forged", "one-endorser-twice", "local", "replayed", "retried", "resent", "late"
    assert [read_block(run, at[name]).metadata.metadata[FLAGS][0] for name in names] == [
        10,
        10,
        0,
        9,
        11,
        0,
        11,
    ]


def test_invalid_transactions_have_no_effect_and_are_at_most_suspicions(run, at):
    report = fedwitness.audit(run, run / "checkpoint.json")
    assert (report.verdict, report.anchored_through, report.checked["rounds"]) == ("valid", at["last"], 2)
    assert {(f.kind, f.code) for f in report.findings} == {("suspicion", "invalid-transaction")}
    assert [(f.block, f.node_id) for f in report.findings] == [
        (at["forged"], "client-0"),
        (at["one-endorser-twice"], "client-0"),
        (at["replayed"], "client-0"),
        (at["late"], "client-2"),
    ]
    records = fedwitness.ledger(run, round=1)
    assert [record["node_id"] for record in records] == ["server", "client-0", "client-1"]
    assert records[1]["block"] == at["local"]


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("local", 11),
        ("opening", 10),
        ("admission", 1),
        ("forged", 0),
        ("one-endorser-twice", 0),
        ("replayed", 0),
        ("late", 0),
    ],
)
def test_a_flipped_flag(run, at, name, flag):
    with editing_block(run, at[name]) as block:
        block.metadata.metadata[FLAGS] = bytes([flag])
    assert proofs(run) == [("validation-flag", at[name])]


def edit_record(block):
    assert b'"test_accuracy": 0.75' in block.data.data[0]
    block.data.data[0] = block.data.data[0].replace(b'"test_accuracy": 0.75', b'"test_accuracy": 0.99')


def test_an_edited_record(run, at):
    with editing_block(run, at["local"]) as block:
        edit_record(block)
    assert proofs(run) == [("block-content", at["local"])]


def test_an_edited_record_with_its_hashes_mended(run, at):
    with editing_block(run, at["local"]) as block:
        edit_record(block)
        block.header.data_hash = hashlib.sha256(block.data.data[0]).digest()
    with editing_block(run, at["local"] + 1) as following:
        following.header.previous_hash = header_hash(block.header)
    assert proofs(run) == [("block-signature", at["local"])]


def test_a_transaction_split_in_two_has_the_same_hash_and_is_caught(run, at):
    with editing_block(run, at["local"]) as block:
        envelope = common_pb2.Envelope.FromString(block.data.data[0])
        block.data.data[:] = [
            packed(common_pb2.Envelope(**{k: getattr(envelope, k)})) for k in ("payload", "signature")
        ]
        block.metadata.metadata[FLAGS] = b"\x04\x04"
    assert proofs(run) == [("block-content", at["local"])]


def test_missing_swapped_and_cut_blocks(run, at):
    last, eighth, ninth = (block_path(run / "ledger", number) for number in (at["last"], 8, 9))
    last.unlink()
    assert proofs(run) == []
    assert proofs(run, run / "checkpoint.json") == [("checkpoint-height", at["last"])]
    ninth.replace(eighth)
    assert proofs(run) == [("block-order", 8)]
    eighth.unlink()
    assert proofs(run) == [("block-missing", 8)]


def test_the_manifest_chooses_the_task_and_a_checkpoint_covers_it(run):
    manifest = run / "ledger" / "fabric.json"
    manifest.write_text(manifest.read_text().replace('"task"', '"other-task"'))
    assert [f.code for f in fedwitness.audit(run).findings] == ["wrong-aggregate"]
    assert "checkpoint-root" in [f.code for f in fedwitness.audit(run, run / "checkpoint.json").findings]
    manifest.write_text(manifest.read_text().replace("other-task", "none"))
    assert fedwitness.audit(run).verdict == "incomplete"


def config_in(run, number):
    envelope = common_pb2.Envelope.FromString(read_block(run, number).data.data[0])
    return configtx_pb2.ConfigEnvelope.FromString(EndorsedTransaction(envelope.payload).data)


def keep_one_signature(change):
    payload = common_pb2.Payload.FromString(change.last_update.payload)
    request = configtx_pb2.ConfigUpdateEnvelope.FromString(payload.data)
    del request.signatures[1:]
    payload.data = packed(request)
    change.last_update.payload = packed(payload)


def organisations(change):
    return change.config.channel_group.groups["Application"].groups


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (keep_one_signature, "does not satisfy '/Channel/Application/Admins'"),
        (lambda c: organisations(c)["org5"].CopyFrom(organisations(c)["org4"]), "not as the signed update"),
        (lambda c: organisations(c).pop("org2"), "not as the signed update"),
        (
            lambda c: organisations(c)["org1"].values["MSP"].CopyFrom(organisations(c)["org4"].values["MSP"]),
            "org1/MSP",
        ),
        (lambda c: setattr(c.config, "sequence", 5), "not the next change"),
    ],
)
def test_an_orderer_alone_cannot_change_the_channel(original, at, edit, message):
    before, change = (
        ChannelConfig("fedwitness", config_in(original, 0).config),
        config_in(original, at["admission"]),
    )
    assert "org4" in before.changed_by(change).group_of_msp
    edit(change)
    with pytest.raises(UnauthorisedChange, match=message):
        before.changed_by(change)


def signed_parts(block):
    signed = common_pb2.Metadata.FromString(block.metadata.metadata[0]) if block.header.number else None
    signatures = signed and (signed.value, [(s.signature_header, s.signature) for s in signed.signatures])
    return (
        packed(block.header),
        list(block.data.data),
        signatures,
        [flag == 0 for flag in block.metadata.metadata[FLAGS]],
    )


@settings(max_examples=150)
@given(
    number=st.integers(0, 14),
    place=st.integers(0, 90) | st.integers(-1100, -1) | st.integers(0, 2**16),
    bit=st.integers(0, 7),
)
def test_a_flipped_bit_is_caught_unless_it_changes_nothing_that_counts(number, place, bit):
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(STORED, Path(scratch) / "copy")
        data = bytearray(block_path(run / "ledger", number).read_bytes())
        data[place % len(data)] ^= 1 << bit
        block_path(run / "ledger", number).write_bytes(data)
        if not proofs(run):
            assert signed_parts(read_block(run, number)) == signed_parts(read_block(STORED, number))
