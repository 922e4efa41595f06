"""Records that use no newer field keep their signed bytes, and give the state that the first release wrote."""

import hashlib
import tarfile
from pathlib import Path

import pytest

from fedwitness.chaincode import contract
from fedwitness.chaincode.envelope import signed_bytes
from fedwitness.ledger_gateway.embedded.storage import verified_blocks
from fedwitness.ledger_gateway.world_state import Draft, KeyValues

RUNS = Path(__file__).parents[1] / "fixtures/release-1/runs.tar.xz"
# What `replay_digest` gives with the contract of the first release.
RELEASED = {
    "upsample": "0909f1b1c5b41266613a9be2a8917b03bae6f106c8790d9c7276b14400248070",
    "fltrust": "43e61bc00edb997531d5113309057afe2d6b93a3bd27f609bb070896d0ceda90",
    "median-batchnorm": "46a830ee37f61ed99c12ffb898ba515d9ab5e1419cabab19a441ea0e8770976e",
    "repair": "82fc336f93d137b4fc2e36bb7601f59adabec7db1bbb033d74233c4f99d05f19",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(RUNS) as archive:
        archive.extractall(folder, [file for file in archive if "/ledger/" in file.name], filter="tar")
    return lambda run: [tx for block in verified_blocks(folder / run / "ledger") for tx in block.transactions]


def replay_digest(transactions):
    """Hash the keys that each transaction reads, and the keys and bytes that it writes."""
    state, digest, reads = KeyValues(), hashlib.sha256(), set()
    for transaction in transactions:
        draft = Draft(state)
        draft.get, draft.prefetch = lambda key: reads.add(key) or state.get(key), reads.update
        assert contract.apply(draft, transaction)
        reads.discard(f"{transaction.record.task_id}.survey-1/rules")  # A new task asks who began its series.
        digest.update(repr((sorted(reads), sorted(draft.writes.items()))).encode())
        state.update(draft.writes)
        reads.clear()
    return digest.hexdigest()


@pytest.mark.parametrize("run", RELEASED)
def test_a_released_record_is_signed_again_with_the_same_bytes(stored, run):
    transactions = stored(run)
    assert {"Task", "Join", "GlobalModel", "LocalModel", "Finish"} <= {type(tx.record).__name__ for tx in transactions}
    for tx in transactions:
        again = signed_bytes(tx.envelope["ledger_id"], tx.envelope["method"], tx.record.model_dump())
        assert hashlib.sha256(again).hexdigest() == tx.tx_id, tx.record


@pytest.mark.parametrize("run", RELEASED)
def test_a_released_ledger_reads_and_writes_the_same_keys(stored, run):
    assert replay_digest(stored(run)) == RELEASED[run]
