"""A silo's own audit: what it stops on, what it goes on after, and what it is never given."""

import random
import shutil
import threading
from contextlib import closing

import pytest

import fedwitness
from fedwitness.auditing.silo_audit import SiloAudit
from fedwitness.chaincode.records import GlobalModel
from fedwitness.chaincode.refusal import Refusal
from fedwitness.deployment.ledger_follower import AuditStop
from fedwitness.deployment.own_audit import require_not_stopped
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger
from fedwitness.ledger_gateway.ledger import Receipt
from fedwitness.runs.folder import RunFolder
from tests.support.history import History, member, rewrite, sql
from tests.support.own_audit import Hosts
from tests.support.secure_task import Schedule, SecureTask


@pytest.fixture
def hosts(ledger, consortium, tmp_path):
    with Hosts(tmp_path, ledger, consortium) as running:
        yield running


@pytest.fixture
def silo(tmp_path_factory):
    return tmp_path_factory.mktemp("silo")


@pytest.fixture
def new_task(ledger, consortium, tmp_path):
    return lambda acts=None, **plan: SecureTask(ledger, consortium, tmp_path, Schedule(acts or {}, **plan)).begin()


def own_audit(folder):
    return SiloAudit.all_in(RunFolder(folder))["client-0"]


def proofs(folder, checkpoint=None):
    return {(one.node_id, one.code) for one in fedwitness.audit(folder, checkpoint).findings if one.kind == "proof"}


def held(folder):
    return {path.stem for path in folder.glob("nodes/*/models/*")}


def test_it_checks_each_round_once_and_leaves_the_generators_of_training_alone(new_task, hosts, silo):
    task = new_task(rounds=3, groups=2).play()
    before = random.getstate()
    with hosts.silo(silo) as audit:
        audit.catch_up()
    assert random.getstate() == before and audit._report.checked["rounds"] == 3
    assert fedwitness.audit(silo, silo / "checkpoint.json").verdict == "valid"
    vectors = {signed.record.sha256 for signed in task.signed if getattr(signed.record, "phase", "") == "masked"}
    assert len(vectors) == 12 and held(silo).isdisjoint(vectors)


@pytest.mark.parametrize(
    ("acts", "code"),
    [
        ({"server close": "other-model"}, "wrong-aggregate"),
        ({"server sum": "omit+tag"}, "wrong-sum"),
        ({"server sum": "slander"}, "false-exclusion"),
    ],
)
def test_a_proof_against_the_server_ends_any_wait_and_stays_in_the_folder(new_task, hosts, silo, acts, code):
    new_task(acts, rounds=2).play()
    with pytest.raises(AuditStop, match=rf"proof against server \({code}, round 1"), hosts.silo(silo):
        threading.Event().wait(60)
    assert ("server", code) in proofs(silo, silo / "checkpoint.json")
    with pytest.raises(AuditStop, match="earlier start"):
        require_not_stopped(hosts.config("client-0", silo))
    (silo / "nodes/client-0/audit.json").unlink()
    with pytest.raises(AuditStop, match=code):
        hosts.audit_all(silo)


def test_a_proof_against_another_client_is_kept_and_halts_nobody(new_task, hosts, silo):
    new_task({"client-1 sum": "false-tag"}, rounds=2).play()
    hosts.audit_all(silo)
    found = own_audit(silo)
    assert [(one.node_id, one.code) for one in found.findings if one.kind == "proof"] == [("client-1", "wrong-tag")]
    assert (found.round_id, found.stopped, proofs(silo)) == (2, None, {("client-1", "wrong-tag")})


def test_it_answers_no_round_while_the_server_holds_back_a_sum(new_task, hosts, silo, tmp_path):
    task = new_task(rounds=3, task={"keep_models": 1})
    task.play_round()
    (sha256,) = (signed.record.sha256 for signed in task.signed if getattr(signed.record, "phase", "") == "sum")
    hidden = (file := task.stores["server"].path(sha256)).rename(tmp_path / "hidden")
    with hosts.silo(silo) as audit:
        answer = threading.Thread(target=audit.before_submitting, args=[{"task_id": "task", "round_id": 2}])
        answer.start()
        with pytest.raises(fedwitness.RunFailed, match="could not check block"):
            audit.catch_up(patience=0.5)
        assert answer.is_alive() and fedwitness.audit(silo).verdict == "valid"
        hidden.rename(file)
        answer.join()

    task.play()
    file.unlink()  # Now it is old enough.
    hosts.audit_all(late := tmp_path / "late")
    assert own_audit(late).missing == [sha256]
    assert [one.code for one in fedwitness.audit(late).unchecked] == ["pruned"]
    hosts.audit_all(silo)
    assert fedwitness.audit(silo).verdict == "valid"


def test_in_a_plain_task_it_checks_the_records_and_gets_no_local_model(history, hosts, silo):
    history.start().all_publish()
    local = history.answers["client-1"]
    history.store("server", history.weights[local["sha256"]])
    history.publish_global()
    hosts.audit_all(silo)
    assert [one.code for one in fedwitness.audit(silo).unchecked] == ["left-out"] and len(held(silo)) == 2
    with pytest.raises(UnusableModel, match="403"):
        path, me = f"/public/{history.ledger.last_block}/{local['sha256']}", history.signers["client-0"]
        list(hosts.exchange.download(me, hosts.server, path, local["size"]))

    history.all_publish()
    history.publish_global(training_accuracy=1.0)
    with pytest.raises(AuditStop, match="wrong-figures"):
        hosts.audit_all(silo)


def test_only_members_get_blocks_and_files(history, hosts, consortium):
    history.start().all_publish()
    history.change_members("nodeRemove", member_id="client-2")
    history.publish_global()
    history.play_to_the_end()
    end, final = history.ledger.last_block, f"/public/{history.ledger.last_block}/{history.opening['sha256']}"
    later = History(history.ledger, consortium, history.nodes, "task.2")
    later.create(members=[member(consortium.clients[name]) for name in ("client-0", "client-7")])

    def last_for(name):
        page = hosts.connect(consortium.clients[name]).call("blocksGet", first=0)
        assert len(page["blocks"]) == page["last"] + 1
        return page["last"]

    assert [last_for(name) for name in ("client-0", "client-1", "client-7")] == [end + 1, end, end + 1]
    hosts.files.catch_up()
    for name in "client-0", "client-1", "client-7":
        assert hosts.files.answer(final, consortium.clients[name].identity)
    for name in "client-2", "client-9":
        assert hosts.files.answer(final, consortium.clients[name].identity) is None
        with pytest.raises(Refusal, match="no member"):
            last_for(name)


@pytest.mark.parametrize("goes_on", [False, True])
def test_it_stops_at_a_history_that_was_signed_anew_and_keeps_both(history, consortium, silo, tmp_path, goes_on):
    history.start().all_publish()
    with Hosts(tmp_path, history.ledger, consortium) as hosts:
        hosts.audit_all(silo)
    if goes_on:
        history.publish_global()
    other = tmp_path / "other"
    for name in "ledger", "nodes":
        shutil.copytree(tmp_path / name, other / name)
    rewrite(other, consortium.gateway, lambda sent: [*sent[:6], sent[7], sent[6], *sent[8:]])
    forked = EmbeddedLedger(other / "ledger", other / "addresses", consortium.gateway)
    with closing(forked), Hosts(other, forked, consortium) as hosts, pytest.raises(AuditStop, match="at a fork"):
        hosts.audit_all(silo)
    assert proofs(silo, silo / "checkpoint.json") == set()
    assert proofs(silo / "fork", silo / "checkpoint.json") == {(None, "checkpoint-head")}


def test_it_holds_the_gateway_to_a_receipt_across_a_restart(history, hosts, silo):
    receipt = history.start().publish_local("client-0")
    with hosts.silo(silo) as audit:
        audit.add_receipt(receipt)
        audit.add_receipt(Receipt("ab" * 32, receipt.block + 1))
        audit.catch_up()
    history.publish_local("client-1")
    with pytest.raises(AuditStop, match=f"acknowledged its record abababababab in block {receipt.block + 1}"):
        hosts.audit_all(silo)


def test_it_does_not_answer_a_global_record_that_the_ledger_lacks(history, hosts, silo):
    answer = {"task_id": "task"} | history.start().local_fields("client-0")
    with pytest.raises(AuditStop, match="not the one in"), hosts.silo(silo) as audit:
        audit.before_submitting(answer)
        assert own_audit(silo).stopped is None
        audit.before_submitting(answer | {"base_sha256": "cd" * 32})


def test_a_final_model_counts_only_if_the_ledger_has_it(history, hosts, silo):
    final = GlobalModel.model_validate(
        {"task_id": "task", "node_id": "server"} | history.start().play_to_the_end().opening
    )
    with pytest.raises(AuditStop, match="not the one in"), hosts.silo(silo) as audit:
        audit.check_through(final)
        assert own_audit(silo).round_id == 2
        audit.check_through(final.model_copy(update={"sha256": "cd" * 32}))


def test_damage_to_its_own_folder_blames_nobody_and_can_be_mended(new_task, hosts, silo):
    new_task().play()
    hosts.audit_all(silo)
    (file := next(silo.glob("nodes/server/models/*"))).write_bytes(b"rotten")
    with pytest.raises(fedwitness.DamagedLedger, match="Delete that file"):
        hosts.audit_all(silo)
    file.unlink()
    sql(silo, "UPDATE blocks SET body = '{}' WHERE number = 3")
    with pytest.raises(fedwitness.DamagedLedger, match="Block 3 is damaged"):
        hosts.audit_all(silo)
    shutil.rmtree(silo / "ledger")
    require_not_stopped(hosts.config("client-0", silo))
    hosts.audit_all(silo)
    assert fedwitness.audit(silo, silo / "checkpoint.json").verdict == "valid"
