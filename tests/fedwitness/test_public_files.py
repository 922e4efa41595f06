"""Which public files a silo gets, and which it may go without."""

import pytest

from fedwitness.auditing.silo_audit import SiloAudit
from fedwitness.chaincode.records import Follows, StartFrom, Task
from fedwitness.deployment.key_register import Change, KeyRegister
from fedwitness.errors import RunFailed
from fedwitness.fl_nodes.exchange.store import ModelStore, retention_of
from fedwitness.runs.folder import RunFolder
from tests.support.history import History, member, model
from tests.support.own_audit import Hosts
from tests.support.secure_task import Schedule, SecureTask


@pytest.fixture
def hosts(ledger, consortium, tmp_path):
    with Hosts(tmp_path, ledger, consortium) as running:
        yield running


def caught_up(hosts, folder):
    with hosts.silo(folder) as audit:
        audit.catch_up(patience=3)
    return SiloAudit.all_in(RunFolder(folder))["client-0"]


def test_a_client_cannot_halt_late_silos_by_signing_the_global_model_as_its_own(history, hosts, tmp_path):
    history.start().publish_local("client-1", model(0))
    history.play_to_the_end()
    hosts.files.catch_up()
    assert caught_up(hosts, tmp_path / "late").round_id == 2


def test_a_retired_key_gets_no_file_of_an_earlier_task(history, hosts, consortium, tmp_path):
    final = history.start().play_to_the_end().opening["sha256"]
    History(history.ledger, consortium, history.nodes, "task.2").create(members=[member(history.signers["client-0"])])
    path, left = f"/public/{history.ledger.last_block}/{final}", consortium.clients["client-1"].identity
    hosts.files.catch_up()
    assert hosts.files.answer(path, left)
    (owner := RunFolder(tmp_path).private / "owner").mkdir()
    KeyRegister(owner).add(Change(time="", name="client-1", role="client", old_key=left.public_key))
    assert hosts.files.answer(path, left) is None


def test_an_old_record_with_its_digest_does_not_excuse_a_new_model(history, hosts, tmp_path):
    history.start(rounds=4, keep_models=1)
    for result in None, None, None, model(0):  # At last, it goes back to its first model.
        history.all_publish()
        history.publish_global(result)
    ModelStore(history.nodes, "server").path(history.opening["sha256"]).unlink()
    with pytest.raises(RunFailed, match=f"could not check block {history.ledger.last_block}"):
        caught_up(hosts, tmp_path / "late")


def test_a_check_that_it_cannot_make_is_counted_although_the_task_prunes(ledger, consortium, hosts, tmp_path):
    task = SecureTask(ledger, consortium, tmp_path, Schedule(rounds=3, task={"keep_models": 1})).begin().play()
    (first, *_) = (signed.record.sha256 for signed in task.signed if getattr(signed.record, "phase", "") == "sum")
    task.stores["server"].path(first).unlink()
    assert caught_up(hosts, tmp_path / "late").unchecked == {"model-missing": 1, "aggregate": 1}


def test_a_later_task_does_not_prune_a_first_model_that_it_shares_with_an_earlier_one(history):
    first = history.store("server", model(0))["sha256"]
    later = {
        "follows": Follows.model_construct(task_id="task", withdrawn=[]),
        "start_from": StartFrom.model_construct(first_model_sha256=first),
    }
    task = Task.model_validate(history.task_fields(keep_models=1)).model_copy(update=later)
    store = ModelStore(history.nodes, "server", retention_of(task, history.nodes, ["server"]))
    store.save(model(0))
    store.open_round(5)
    assert store.path(first).exists()
