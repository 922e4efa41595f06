import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.embedded.storage import BlockFile, verified_blocks
from fedwitness.ledger_gateway.ledger import CannotOpenLedger, LedgerUnavailable
from tests.support.history import ADDRESS, History, member
from tests.support.running import ROOT

WRITE_UNTIL_KILLED = """
import sys
from pathlib import Path
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.network.consortium import open_consortium
from tests.support.history import History

folder = Path(sys.argv[1])
consortium = open_consortium(folder / "keys", ["client-0", "client-1", "client-2"])
create_ledger(folder / "ledger", consortium.gateway, consortium.roots)
ledger = EmbeddedLedger(folder / "ledger", folder / "addresses", consortium.gateway)
for n in range(10_000):
    print(History(ledger, consortium, folder, f"task-{n}").create().task_tx_id, flush=True)
"""


@pytest.mark.parametrize("acknowledged", [1, 37, 400])
def test_no_acknowledged_transaction_is_lost_in_a_crash(tmp_path, acknowledged):
    command = [sys.executable, "-c", WRITE_UNTIL_KILLED, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as writer:
        told = [writer.stdout.readline() for _ in range(acknowledged)]
        writer.kill()
        told += writer.stdout.readlines()
    assert writer.returncode == -signal.SIGKILL
    stored = [tx.tx_id for block in verified_blocks(tmp_path / "ledger") for tx in block.transactions]
    assert stored[: len(told)] == [line.strip() for line in told]


def test_a_ledger_reopens_with_its_state(tmp_path, consortium):
    place = tmp_path / "ledger", tmp_path / "addresses"
    create_ledger(place[0], consortium.gateway, consortium.roots)
    with closing(EmbeddedLedger(*place, consortium.gateway)) as ledger:
        history = History(ledger, consortium, tmp_path).start()
        first = history.publish_local("client-0")
    assert [path.name for path in place[0].iterdir()] == ["ledger.sqlite"]
    with pytest.raises(CannotOpenLedger, match="another key"):
        EmbeddedLedger(*place, consortium.server)
    with pytest.raises(FileExistsError):
        create_ledger(place[0], consortium.gateway, consortium.roots)
    with closing(EmbeddedLedger(*place, consortium.gateway)) as history.ledger:
        assert history.publish_local("client-0") == first
        assert history.ask("server", "dataGet", round_id=1, node_id="client-0") == {"address": ADDRESS}
        history.play_to_the_end()


def test_a_block_that_could_not_be_written_leaves_no_state(history, monkeypatch):
    def full_disk(self, block):
        raise OSError("the disk is full")

    history.start()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(BlockFile, "append", full_disk)
        history.publish_local("client-0")
    assert history.ask("server", "metadataGet", role="local")["records"] == []
    history.play_to_the_end()


def test_a_hundred_clients_publish_at_once_and_no_record_is_lost(history, consortium):
    clients = [f"client-{n}" for n in range(100)]
    rule = {"name": "uniform", "size": 100, "seed": "ab" * 32}
    history.start(members=[member(consortium.clients[node]) for node in clients], cohort_rule=rule)
    with ThreadPoolExecutor(100) as pool:
        receipts = list(pool.map(history.publish_local, clients))
    assert len({receipt.tx_id for receipt in receipts}) == 100
    assert len(history.ask("server", "metadataGet", role="local")["records"]) == 100


def test_a_certificate_from_another_authority_is_refused_even_if_pinned(history, foreigner):
    history.create(members=[member(foreigner)])
    history.signers["client-0"] = foreigner
    with pytest.raises(Refusal) as caught:
        history.join("client-0")
    assert caught.value.reason == "untrusted-certificate"


def test_a_call_that_is_in_flight_as_the_ledger_closes_finds_it_unavailable(history):
    history.create().ledger.close()
    for call in lambda: history.ask("server", "taskGet"), lambda: history.join("server"):
        with pytest.raises(LedgerUnavailable):
            call()
