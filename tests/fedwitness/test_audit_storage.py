"""Damage to a stored run. One mutation gives one exact finding, which is against the folder."""

import json
import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedwitness
from fedwitness.auditing.files import ModelFiles
from fedwitness.ledger_gateway.embedded import blocks
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.embedded.storage import stored_blocks, take_checkpoint
from fedwitness.network.consortium import open_consortium
from fedwitness.runs.folder import RunFolder
from tests.support.history import History, member, model, rewrite, sql
from tests.support.running import ROOT

# Blocks: 0 genesis, 1 task, 2-5 joins, 6 global, 7-9 local, 10 global, 11-13 local, 14 global, 15 finish.
LAST = 15


def record_history(folder, consortium):
    create_ledger(folder / "ledger", consortium.gateway, consortium.roots)
    with closing(EmbeddedLedger(folder / "ledger", folder / "addresses", consortium.gateway)) as ledger:
        history = History(ledger, consortium, folder / "nodes").start().play_to_the_end()
    (folder / "checkpoint.json").write_text(take_checkpoint(folder / "ledger").model_dump_json())
    return history


@pytest.fixture(scope="module")
def original(tmp_path_factory, consortium):
    folder = tmp_path_factory.mktemp("original")
    record_history(folder, consortium)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def findings(folder, checkpoint=None):
    report = fedwitness.audit(folder, checkpoint)
    assert all((finding.kind, finding.node_id) == ("proof", None) for finding in report.findings)
    assert (report.verdict == "invalid") == bool(report.findings)
    return [(finding.code, finding.block) for finding in report.findings]


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8 % len(data)] ^= 1 << bit % 8
    return bytes(changed)


def flip_in_block(folder, number, column, bit):
    ((data,),) = sql(folder, f"SELECT {column} FROM blocks WHERE number = ?", number)
    sql(folder, f"UPDATE blocks SET {column} = ? WHERE number = ?", flipped(data, bit), number)


def swap(folder, one, other):
    for old, new in (one, -1), (other, one), (-1, other):
        sql(folder, "UPDATE blocks SET number = ? WHERE number = ?", new, old)


def repeat(folder, number):
    sql(folder, "UPDATE blocks SET number = -number - 1 WHERE number > ?", number)
    sql(folder, "UPDATE blocks SET number = -number WHERE number < 0")
    sql(
        folder,
        "INSERT INTO blocks SELECT number + 1, header, body, signature FROM blocks WHERE number = ?",
        number,
    )


def test_the_untouched_history_is_valid_and_the_audit_changes_nothing(folder):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert fedwitness.audit(folder).as_json() == {
        "verdict": "valid",
        "anchored_through": None,
        "findings": [],
        "unchecked": [],
        "cleared": [],
    }
    assert fedwitness.audit(folder, folder / "checkpoint.json").anchored_through == LAST
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("mutate", "expected"),
    [
        (lambda f: flip_in_block(f, 8, "body", 999), ("block-content", 8)),
        (lambda f: flip_in_block(f, 0, "body", 81), ("block-content", 0)),
        (lambda f: flip_in_block(f, 8, "signature", 99), ("block-signature", 8)),
        (lambda f: flip_in_block(f, 8, "header", 0), ("block-unreadable", 8)),
        (lambda f: sql(f, "DELETE FROM blocks WHERE number = 8"), ("block-missing", 8)),
        (lambda f: sql(f, "DELETE FROM blocks WHERE number = 0"), ("block-missing", 0)),
        (lambda f: sql(f, "DELETE FROM blocks"), ("block-missing", 0)),
        (lambda f: swap(f, 7, 8), ("block-order", 7)),
        (lambda f: swap(f, 0, 1), ("block-order", 0)),
        (lambda f: repeat(f, 8), ("block-order", 9)),
        (lambda f: repeat(f, LAST), ("block-order", LAST + 1)),
        (lambda f: sql(f, "UPDATE blocks SET body = 5 WHERE number = 3"), ("block-content", 3)),
        (lambda f: (f / "ledger" / "ledger.sqlite").unlink(), ("ledger-unreadable", None)),
        (lambda f: sql(f, "DROP TABLE blocks"), ("ledger-unreadable", None)),
        (
            lambda f: (f / "ledger" / "ledger.sqlite").write_text("no database" * 99),
            ("ledger-unreadable", None),
        ),
        (lambda f: os.truncate(f / "ledger" / "ledger.sqlite", 9000), ("ledger-unreadable", None)),
    ],
)
def test_damage_without_the_writers_key(folder, mutate, expected):
    mutate(folder)
    assert findings(folder) == [expected]
    with pytest.raises(fedwitness.DamagedLedger):
        fedwitness.ledger(folder)


def test_a_view_that_never_ends_is_not_run(folder):
    sql(folder, "DROP TABLE blocks")
    endless = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n)"
    sql(folder, f"CREATE VIEW blocks AS {endless} SELECT i number, i header, i body, i signature FROM n")
    assert findings(folder) == [("ledger-unreadable", None)]


def test_a_signed_block_that_follows_another_history(folder, consortium):
    body = json.loads(list(stored_blocks(folder / "ledger"))[8].body)
    sql(
        folder,
        "REPLACE INTO blocks VALUES (?, ?, ?, ?)",
        *blocks.seal_block(8, "0" * 64, body, consortium.gateway),
    )
    assert findings(folder) == [("block-link", 8)]


def edited(envelope):
    return envelope | {"fields": envelope["fields"] | {"test_accuracy": 1.0}}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda e: [*e[:6], edited(e[6]), *e[7:]], ("transaction-signature", 7)),
        (lambda e: [*e[:7], e[6], *e[7:]], ("duplicate-transaction", 8)),
        (lambda e: [*e[:6], *e[7:]], ("refused-transaction", 9)),
        (lambda e: [*e[:5], e[6], e[5], *e[7:]], ("refused-transaction", 6)),
    ],
    ids=["edited", "repeated", "cut-out", "moved"],
)
def test_what_the_operator_rewrites_is_never_held_against_a_node(folder, consortium, edit, expected):
    rewrite(folder, consortium.gateway, edit)
    assert findings(folder) == [expected]


def test_a_record_from_an_outside_authority(history, tmp_path, consortium, foreigner):
    forged = history.start().seal("client-0", "metadataPublish", history.local_fields("client-0"), foreigner)
    rewrite(tmp_path, consortium.gateway, lambda envelopes: [*envelopes, forged])
    assert findings(tmp_path) == [("certificate", 7)]


def test_an_operator_and_a_client_together_cannot_frame_the_server(history, tmp_path, consortium):
    other_answer = history.start().seal("client-0", "metadataPublish", history.local_fields("client-0", model(77)))
    history.play_to_the_end()
    rewrite(tmp_path, consortium.gateway, lambda e: [*e[:6], other_answer, *e[7:]])
    assert findings(tmp_path) == [("refused-transaction", 10)]


def test_an_operator_cannot_frame_the_server_by_hiding_a_removal(history, tmp_path, consortium):
    history.start().change_members("nodeRemove", member_id="client-1")
    history.play_to_the_end()
    rewrite(tmp_path, consortium.gateway, lambda all: [e for e in all if e["method"] != "nodeRemove"])
    assert findings(tmp_path) == [("refused-transaction", 10)]


def test_a_cut_tail_shows_only_against_a_checkpoint(folder):
    sql(folder, "DELETE FROM blocks WHERE number > 12")
    assert findings(folder) == []
    assert [note["code"] for note in fedwitness.audit(folder).as_json()["notes"]] == ["unfinished"]
    assert findings(folder, folder / "checkpoint.json") == [("checkpoint-height", 13)]


def test_a_ledger_signed_anew_shows_only_against_a_checkpoint(folder, consortium, tmp_path):
    rewrite(folder, consortium.gateway, lambda e: [*e[:6], e[7], e[6], *e[8:]])
    assert findings(folder) == []
    assert findings(folder, folder / "checkpoint.json") == [("checkpoint-head", LAST)]

    record_history(tmp_path / "anew", open_consortium(tmp_path / "keys", list(consortium.clients)[:3]))
    assert findings(tmp_path / "anew") == []
    assert findings(tmp_path / "anew", folder / "checkpoint.json") == [("checkpoint-root", 0)]


def test_an_early_checkpoint_anchors_only_what_it_saw(history, tmp_path):
    history.start()
    (tmp_path / "early.json").write_text(take_checkpoint(tmp_path / "ledger").model_dump_json())
    history.change_members("nodeAdmit", member=member(history.signers["client-3"]))
    report = fedwitness.audit(tmp_path, tmp_path / "early.json")
    assert (report.verdict, report.anchored_through) == ("valid", 6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_checkpoint_as_windows_saves_it(folder, encoding):
    path = folder / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert fedwitness.audit(folder, path).anchored_through == LAST


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}', "[" * 50_000])
def test_a_bad_checkpoint_is_bad_input_and_no_verdict(folder, content):
    (folder / "checkpoint.json").write_text(content)
    with pytest.raises(fedwitness.InputError, match="is not a checkpoint"):
        fedwitness.audit(folder, folder / "checkpoint.json")


def test_a_ledger_of_a_later_format_is_bad_input_and_no_verdict(tmp_path, consortium, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "FORMAT", 2)
        create_ledger(tmp_path / "ledger", consortium.gateway, consortium.roots)
    with pytest.raises(fedwitness.InputError, match="has format 2"):
        fedwitness.audit(tmp_path)


def test_a_later_format_must_be_signed_to_be_believed(folder, consortium):
    body = json.loads(next(stored_blocks(folder / "ledger")).body) | {"format": 2}
    sql(
        folder,
        "REPLACE INTO blocks VALUES (?, ?, ?, ?)",
        *blocks.seal_block(0, "0" * 64, body, consortium.server),
    )
    assert findings(folder) == [("block-signature", 0)]


def test_a_reused_inode_is_not_taken_for_damage(folder):
    report, (first, second) = fedwitness.AuditReport(), (model_of(folder, "client-1", r) for r in (1, 2))
    files = ModelFiles(RunFolder(folder), report)
    files.check_the_rest()
    first.write_bytes(second.read_bytes())
    first.replace(second)
    files.check_the_rest()
    assert report.findings == []


def model_of(folder, node, round_id):
    (record,) = fedwitness.ledger(folder, round_id, node)
    return folder / "nodes" / node / "models" / record["weights_file"]


@pytest.mark.parametrize(("node", "block"), [("client-1", 12), ("server", 10)])
def test_a_damaged_model(folder, node, block):
    path = model_of(folder, node, 2)
    path.write_bytes(flipped(path.read_bytes(), 1200))
    assert findings(folder) == [("model-damaged", block)]


def test_a_damaged_second_copy(folder):
    path = model_of(folder, "client-1", 2)
    (folder / "nodes" / "server" / "models" / path.name).write_bytes(b"junk")
    assert findings(folder) == [("model-damaged", 12)]


def test_a_missing_model_is_unchecked_unless_the_server_kept_it(folder):
    path = model_of(folder, "client-1", 2)
    kept = path.rename(folder / "nodes" / "server" / "models" / path.name)
    assert fedwitness.audit(folder).verdict == "valid"
    kept.unlink()
    report = fedwitness.audit(folder)
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert [(u.code, u.round_id) for u in report.unchecked] == [("model-missing", 2), ("aggregate", 2)]


numbers, bits = st.integers(0, LAST), st.integers(0, 2**16)


@settings(max_examples=300)
@given(data=st.data(), kind=st.sampled_from(["header", "body", "signature", "model", "delete", "swap", "repeat"]))
def test_any_edit_is_invalid_and_accuses_no_node(original, data, kind):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(original, Path(scratch) / "copy")
        if kind == "model":
            path = data.draw(st.sampled_from(sorted(p.relative_to(folder) for p in folder.glob("nodes/*/*/*"))))
            (folder / path).write_bytes(flipped((folder / path).read_bytes(), data.draw(bits)))
        elif kind == "delete":
            sql(folder, "DELETE FROM blocks WHERE number = ?", data.draw(st.integers(0, LAST - 1)))
        elif kind == "swap":
            swap(folder, *data.draw(st.lists(numbers, min_size=2, max_size=2, unique=True)))
        elif kind == "repeat":
            repeat(folder, data.draw(numbers))
        else:
            flip_in_block(folder, data.draw(numbers), kind, data.draw(bits))
        assert len(findings(folder)) == 1


@settings(max_examples=300)
@given(bit=st.integers(0, 1200) | st.integers(0, 2**19))
def test_a_bit_flipped_anywhere_in_the_file_never_passes_for_another_history(original, bit):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(original, Path(scratch) / "copy")
        path = folder / "ledger" / "ledger.sqlite"
        path.write_bytes(flipped(path.read_bytes(), bit))
        if not findings(folder, original / "checkpoint.json"):
            assert list(stored_blocks(folder / "ledger")) == list(stored_blocks(original / "ledger"))


def test_a_ledger_stored_in_format_1_still_opens():
    stored = ROOT / "tests" / "fixtures" / "embedded-1"
    report = fedwitness.audit(stored, stored / "checkpoint.json")
    assert (report.verdict, report.anchored_through, len(fedwitness.ledger(stored))) == ("valid", LAST, 9)


@pytest.mark.parametrize(
    ("gone", "codes"), [([1, 2], ["pruned"]), ([1, 2, 4], ["model-missing", "aggregate", "pruned"])]
)
def test_pruning_excuses_only_the_rounds_that_the_task_declares(history, tmp_path, gone, codes):
    history.start(rounds=4, keep_models=2).play_to_the_end()
    for record in fedwitness.ledger(tmp_path, node="client-0"):
        if record["round_id"] in gone:
            (history.nodes / "client-0" / "models" / record["weights_file"]).unlink()
    report = fedwitness.audit(tmp_path)
    assert (report.verdict, [finding.code for finding in report.unchecked]) == ("incomplete", codes)
    assert "2 of rounds 1 to 2 are gone" in report.unchecked[-1].message
