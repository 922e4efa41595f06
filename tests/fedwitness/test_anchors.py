"""Anchors on an in-process EVM behind JSON-RPC, and on a real node where anvil is installed."""

import json

import pytest
from eth_account import Account
from web3 import HTTPProvider

import fedwitness
from fedwitness.network.fabric.plan import free_port
from tests.support.evm import ACCESS_KEY, Chain, in_process_node, real_node, stored
from tests.support.history import rewrite, sql
from tests.support.running import ROOT, cli, read_json


@pytest.fixture(params=[in_process_node, real_node], ids=["in-process", "anvil"])
def chain(request, monkeypatch):
    with request.param() as node:
        yield Chain(*node, monkeypatch)


def test_only_hashes_and_a_height_are_sent_and_the_audit_reads_them_back(chain, tmp_path):
    run = stored("embedded-1", tmp_path)
    receipt = json.loads(cli("anchor", run, "--rpc", chain.url, "--json").stdout)
    kept = read_json(run / "checkpoint.json")
    code = b"\0fedwitness\1" + bytes.fromhex(kept["trust_root"]) + (16).to_bytes(8) + bytes.fromhex(kept["head"])
    assert chain.eth.get_transaction(receipt["transaction"])["input"][11:] == code
    shown = cli("audit", run, "--anchor", chain.account.address.lower(), "--rpc", chain.url).stdout
    assert "anchored through block 15" in shown


def test_a_history_cut_after_anchoring_is_invalid_even_if_anchored_again(chain, tmp_path):
    run = stored("embedded-1", tmp_path)
    fedwitness.anchor(run, chain.url)
    sql(run, "DELETE FROM blocks WHERE number > 10")
    with pytest.raises(fedwitness.DamagedLedger, match="tail was cut"):
        fedwitness.anchor(run, chain.url)
    (run / "checkpoint.json").unlink()
    fedwitness.anchor(run, chain.url)
    assert chain.audit(run) == ("invalid", 10, ["checkpoint-height"])


def test_a_history_rewritten_after_anchoring_is_invalid(chain, history, consortium, tmp_path):
    history.start()
    fedwitness.anchor(tmp_path, chain.url)
    history.play_to_the_end()
    assert chain.audit(tmp_path) == ("valid", 6, [])
    rewrite(tmp_path, consortium.gateway, lambda e: [e[0], e[2], e[1], *e[3:]])
    assert fedwitness.audit(tmp_path).verdict == "valid"
    assert chain.audit(tmp_path) == ("invalid", None, ["checkpoint-head"])


def test_anchors_are_of_one_sender_and_one_ledger(chain, tmp_path):
    embedded, fabric = stored("embedded-1", tmp_path), stored("fabric-1", tmp_path)
    fedwitness.anchor(fabric, chain.url)
    assert chain.audit(embedded) == ("invalid", None, ["checkpoint-root"])
    assert chain.audit(fabric, chain.funded_account()) == ("incomplete", None, [])
    fedwitness.anchor(embedded, chain.url)
    last = read_json(fabric / "blocks.json")["last"]
    assert (chain.audit(embedded), chain.audit(fabric)) == (("valid", 15, []), ("valid", last, []))
    assert "other-anchors" in [
        note.code for note in fedwitness.audit(fabric, anchor=chain.account.address, rpc=chain.url).notes
    ]
    max(fabric.glob("ledger/blocks/*")).unlink()
    assert chain.audit(fabric) == ("invalid", None, ["checkpoint-height"])


def test_a_scenario_anchors_every_n_rounds_and_stores_no_secret(chain, run, tmp_path, monkeypatch):
    keystore = tmp_path / "keystore.json"
    keystore.write_text(json.dumps(Account.encrypt(chain.account.key, "a password", "pbkdf2", 10)))
    monkeypatch.setenv("FEDWITNESS_EVM_PASSWORD", "a password")
    result = run(rounds=4, anchor={"every": 2, "rpc": chain.url, "keystore": keystore})
    heights = [
        json.loads(line)["checkpoint"]["height"] for line in (result.folder / "anchors.jsonl").read_text().splitlines()
    ]
    # The first may already find the last block, and then there is no second.
    assert heights in ([24], *([first, 24] for first in range(15, 24)))
    assert chain.audit(result.folder) == ("valid", 23, [])
    everything = b"".join(path.read_bytes() for path in result.folder.rglob("*") if path.is_file())
    for secret in chain.account.key, chain.account.key.hex().encode(), b"a password", ACCESS_KEY.encode():
        assert secret not in everything


@pytest.mark.parametrize("chain", [in_process_node], indirect=True)
def test_what_would_fail_is_said_before_training_and_repeats_no_secret(chain, run, tmp_path, monkeypatch):
    def message(key, **settings):
        monkeypatch.setenv("FEDWITNESS_EVM_KEY", key)
        with pytest.raises(fedwitness.InputError) as caught:
            run(anchor={"rpc": chain.url} | settings)
        assert ACCESS_KEY not in str(caught.value) and (not key or key not in str(caught.value))
        return str(caught.value)

    good = chain.account.key.hex()
    assert "name a keystore" in message("")
    assert "is not a private key" in message(good[:-2])
    assert "has no funds" in message(Account.create().key.hex())
    assert "no usable answer" in message(good, rpc=f"http://127.0.0.1:{free_port()}/{ACCESS_KEY}")
    assert "name the EVM node" in message(good, rpc=None)
    assert str(int(good, 16))[:20] not in message(good, keystore=int(good, 16))
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(fedwitness.InputError, match="not an account's address"):
        fedwitness.audit(ROOT / "tests/fixtures/embedded-1", anchor=good, rpc=chain.url)


@pytest.mark.parametrize("answer", [{"result": None}, {"result": {}}, {"error": {"code": 1, "message": ACCESS_KEY}}])
def test_a_node_that_answers_nonsense_is_bad_input_and_its_url_stays_secret(answer, monkeypatch):
    monkeypatch.setattr(HTTPProvider, "make_request", lambda *_: {"jsonrpc": "2.0", "id": 0} | answer)
    with pytest.raises(fedwitness.InputError, match="the EVM node") as caught:
        fedwitness.audit(
            ROOT / "tests/fixtures/embedded-1", anchor=f"0x{'a' * 40}", rpc=f"http://127.0.0.1:1/{ACCESS_KEY}"
        )
    assert ACCESS_KEY not in str(caught.value)
