"""Who answers for a key, and whom a silo trusts, after the owner has changed one."""

from types import SimpleNamespace

import pytest

import fedwitness
from fedwitness.chaincode.identity import fingerprint
from fedwitness.chaincode.refusal import Refusal
from fedwitness.deployment.connections import CheckingGatewayClient, exchange_of
from fedwitness.deployment.gateway import _ConsortiumLedger
from fedwitness.deployment.key_changes import with_current_keys
from fedwitness.deployment.membership import Registry
from fedwitness.deployment.removed_gateways import RemovedGateways
from fedwitness.deployment.retired_keys import RetiredKeys
from fedwitness.deployment.runtime import DeployedClient
from fedwitness.deployment.status import Status
from fedwitness.fl_nodes.exchange.routes import Holder, Remote, only
from fedwitness.fl_nodes.nodes.task_view import ForgedRecord, TaskView
from fedwitness.ledger_gateway.client import TransientError
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback
from tests.support.history import History
from tests.support.in_process import DirectGateway
from tests.support.key_changes import change_key, new_key, replace_key
from tests.support.running import wait_until


def print_of(signer):
    return fingerprint(signer.identity.public_key)


def cheat(history, client):
    """It signs a size that its file has not."""
    history.publish_local(client, size=1)


def close_with_cheats(history, *cheats):
    history.all_publish()
    history.publish_global(excluded=dict.fromkeys(cheats, "wrong-digest"))


def view_of(history, name):
    gateway = DirectGateway(history.ledger, history.signers[name])
    return TaskView(gateway, history.task_id, history.task.public_key), gateway


def test_a_proof_goes_to_the_holder_of_the_key_that_signed(history, tmp_path):
    history.start()
    cheat(history, "client-0")
    _, swapped = replace_key(history, "client-0", consent=False)
    replace_key(history, "client-1", consent=True)
    close_with_cheats(history, "client-0")
    replace_key(history, "client-0", consent=True)  # Consent does not make it the first holder again.
    for client in "client-0", "client-1":
        cheat(history, client)
    close_with_cheats(history, "client-0", "client-1")
    history.finish()
    report = fedwitness.audit(tmp_path)
    proofs = {(f.round_id, f.node_id): f.message for f in report.findings if f.kind == "proof"}
    other = f"client-0@{print_of(swapped)[:9]}"
    assert proofs.keys() == {(1, "client-0"), (2, other), (2, "client-1")}
    assert "without the consent" in proofs[2, other] and "consent" not in proofs[2, "client-1"]
    assert "Somebody else may have had that key" in proofs[1, "client-0"]
    notes = [note.message for note in report.notes if note.code == "key-changed"]
    assert ["did not consent" in note for note in notes] == [True, False, False] and not report.unchecked


def test_a_key_that_a_later_task_lists_with_no_record_is_another_holder(history, consortium, tmp_path):
    history.start().play_to_the_end()
    _, handed_over = replace_key(history, "client-1", consent=True)
    later = History(history.ledger, consortium, history.nodes, "task.2")
    later.signers |= {"client-0": (swapped := new_key(history, "client-0")), "client-1": handed_over}
    later.start(follows={"task_id": "task", "withdrawn": []})
    for client in "client-0", "client-1":
        cheat(later, client)
    close_with_cheats(later, "client-0", "client-1")
    report = fedwitness.audit(tmp_path)
    assert {f.node_id for f in report.findings if f.kind == "proof"} == {
        f"client-0@{print_of(swapped)[:9]}",
        "client-1",
    }
    assert [n.node_id for n in report.notes if n.code == "key-changed" and "no record" in n.message] == ["client-0"]


def test_a_node_takes_an_old_keys_records_only_up_to_the_change(history):
    history.start().publish_local("client-0")
    view, gateway = view_of(history, "client-2")
    old, _ = replace_key(history, "client-0", consent=False)
    replace_key(history, "client-1", consent=False)
    history.all_publish()
    assert len(view.records_of(gateway, 1)) == 4
    history.publish_global()
    late = history.seal("client-0", "metadataPublish", history.local_fields("client-0"), signer=old)
    honest = gateway.call
    gateway.call = lambda method, **params: (
        honest(method, **params) | ({"records": [late]} if "round_id" in params else {})
    )
    with pytest.raises(ForgedRecord, match="pinned key"):
        view.records_of(gateway, 2)


def test_peers_follow_a_key_only_by_its_consent(history):
    history.start()
    listed = [print_of(history.signers[name]) for name in ("client-0", "client-1")]
    view, gateway = view_of(history, "client-2")
    _, agreed = replace_key(history, "client-0", consent=True)
    _, swapped = replace_key(history, "client-1", consent=False)
    history.all_publish()
    view.records_of(gateway, 1)
    accepts = DeployedClient(listed, view).accepts_peer
    assert [accepts(key.identity.public_key) for key in (agreed, swapped)] == [True, False]
    _, real = replace_key(history, "client-1", consent=False)
    view.refresh_roster(gateway)
    assert not DeployedClient([*listed, print_of(real)], view).accepts_peer(real.identity.public_key)
    assert DeployedClient([print_of(real)], view_of(history, "client-2")[0]).accepts_peer(real.identity.public_key)


def test_a_silo_reads_the_ledger_before_it_answers_another(history):
    view, gateway = view_of(history.start(), "client-2")

    def answer(path, caller):
        return view.roster.clients[caller.node_id] == caller.public_key

    holder = with_current_keys(Holder(gateway.signer, None, answer), view, gateway)
    keys = replace_key(history, "client-0", consent=True)
    assert [holder.answer("/sealed", key.identity) for key in keys] == [False, True]


def test_a_gateway_holds_a_change_in_every_task_of_the_consortium(history, consortium):
    history.start().play_to_the_end()
    later = History(history.ledger, consortium, history.nodes, "task.2").create(
        follows={"task_id": "task", "withdrawn": []}
    )
    old, new = replace_key(later, "client-0", consent=False)
    stranger = History(history.ledger, consortium, history.nodes, "other")
    stranger.signers["server"] = new_key(history, "server")
    change_key(stranger.create(), consortium.clients["client-1"], None)
    admission = SimpleNamespace(task_id="task", server_key=history.task.public_key)
    status = Status(SimpleNamespace(role="gateway", name="gateway"))
    gateway = _ConsortiumLedger(
        history.ledger, admission, status, RetiredKeys(history.ledger, "task", admission.server_key)
    )
    with pytest.raises(Refusal, match="retired this key"):
        gateway.evaluate("taskGet", {"task_id": "task"}, old.identity)
    for reader in new, consortium.clients["client-1"]:
        assert gateway.evaluate("taskGet", {"task_id": "task"}, reader.identity)["finish"]


def test_a_client_learns_from_the_server_that_its_gateway_is_removed(gateway, consortium, connections, tmp_path):
    retired, me = set(), consortium.clients["client-0"]
    owner = SimpleNamespace(keys=SimpleNamespace(is_retired=retired.__contains__))
    registry = Registry(owner, None, tmp_path / "served", None)

    def answer(path, caller):
        return registry.answer(path, SimpleNamespace(unit="client", public_key=caller.public_key))

    listener = listen_on_loopback()
    exchange = exchange_of(SimpleNamespace(interceptor=None), consortium.roots, 10)
    server = Remote("server", consortium.server.identity.public_key, address_of(listener))
    with exchange.server(listener, only("server"), {"server": Holder(consortium.server, None, answer)}):
        removed = RemovedGateways(tmp_path / "removed")
        (client := CheckingGatewayClient(gateway, me, removed.is_retired, connections)).call("ledgerInfo")
        retired.add(gateway.public_key)
        removed.keep_asking(exchange, me, [server])
        wait_until(lambda: removed.is_retired(gateway.public_key))
    restarted = CheckingGatewayClient(gateway, me, RemovedGateways(tmp_path / "removed").is_retired, connections)
    for one in client, restarted:
        with pytest.raises(TransientError, match="has retired this gateway's key"):
            one.call("ledgerInfo")


def test_a_silo_is_not_suspected_of_the_rounds_in_which_it_had_no_key(history, tmp_path):
    change_key(history.start(rounds=6), history.signers["client-0"], None)
    while history.opening["cohort"]:
        for client in "client-1", "client-2":
            history.publish_local(client)
        history.publish_global(excluded={"client-0": "absent"})
    assert [finding for finding in fedwitness.audit(tmp_path).findings if finding.node_id == "client-0"] == []
