"""Tasks that follow each other, and withdrawals, as the contract and the audit see them."""

import pytest

import fedwitness
from fedwitness.chaincode.refusal import Refusal
from tests.support.history import History, member, model

STAYING = ["client-0", "client-1"]


def withdraw(history, silo, by=None, sequence=1):
    return history.send(by or silo, "nodeWithdraw", {"member_id": silo, "sequence": sequence})


def refused(job, *arguments, **keys):
    with pytest.raises(Refusal) as caught:
        job(*arguments, **keys)
    return caught.value.reason


def codes(history):
    report = fedwitness.audit(history.nodes.parent)
    return report.verdict, {(f.kind, f.code) for f in (*report.findings, *report.unchecked, *report.notes)}


@pytest.fixture
def first(history):
    """client-2 is first drawn in round 2 of 3. Each round's first model is in `openings`."""
    history.start(members=[member(history.signers[name]) for name in STAYING], rounds=3)
    history.openings = {1: history.opening}
    history.change_members("nodeAdmit", member=member(history.signers["client-2"]))
    history.join("client-2")
    while history.opening["cohort"]:
        history.all_publish()
        history.publish_global()
        history.openings[history.opening["round_id"]] = history.opening
    history.finish()
    return history


@pytest.fixture
def follow(first, consortium):
    def follow(round_id=None, withdrawn=("client-2",), task_id="task.2", fresh=model(7), **changes):  # noqa: B008
        second = History(first.ledger, consortium, first.nodes, task_id)
        second.weights = first.weights
        fields = {"follows": {"task_id": "task", "withdrawn": list(withdrawn)}}
        fields["members"] = [member(first.signers[name]) for name in STAYING]
        if round_id:
            sha256 = first.openings[round_id]["sha256"]
            fields["parent"] = {"task_id": "task", "round_id": round_id, "sha256": sha256, "reason": "a test"}
            return second.start(first.weights[sha256], **fields | changes)
        stored = second.store("server", model(7))
        if fresh:
            fields["follows"]["fresh"] = {"sha256": stored["sha256"], "size": stored["size"], "seed": "00" * 32}
        return second.start(fresh or model(7), **fields | changes)

    return follow


@pytest.mark.parametrize("round_id", [2, None])
def test_a_task_from_before_the_silos_first_round_holds_nothing_of_it(first, follow, round_id):
    withdraw(first, "client-2")
    assert ("note", "withdrawal-pending") in codes(first)[1]
    verdict, found = codes(follow(round_id).play_to_the_end())
    assert verdict == "valid"
    assert ("note", "withdrawn") in found
    assert ("note", "withdrawal-pending") not in found


def test_a_server_that_goes_on_from_a_later_model_gets_a_proof(first, follow):
    withdraw(first, "client-2", by="server")
    verdict, found = codes(follow(3).play_to_the_end())
    assert verdict == "invalid"
    assert ("proof", "withdrawal-ignored") in found
    assert ("note", "withdrawn") not in found


def test_a_server_that_admits_the_silo_again_gets_a_proof(first, follow):
    withdraw(first, "client-2")
    second = follow(2)
    second.change_members("nodeAdmit", member=member(second.signers["client-2"]))
    second.join("client-2")
    verdict, found = codes(second.play_to_the_end())
    assert (verdict, ("proof", "withdrawal-ignored") in found, ("note", "withdrawn") in found) == (
        "invalid",
        True,
        False,
    )


def test_a_file_of_unknown_origin_is_not_taken_for_a_fresh_start(first, follow):
    withdraw(first, "client-2")
    sha256 = first.store("server", model(7))["sha256"]
    second = follow(start_from={"name": "found.safetensors", "sha256": sha256, "first_model_sha256": sha256})
    verdict, found = codes(second.play_to_the_end())
    assert (verdict, ("unchecked", "withdrawn") in found) == ("incomplete", True)


def test_the_contract_holds_the_next_task_to_the_withdrawals(first, follow):
    withdraw(first, "client-2")
    assert refused(follow, 2, withdrawn=()) == "stale-membership"
    assert refused(follow, 2, task_id="task.3") == "wrong-base"
    assert refused(follow, 2, members=[member(first.signers["client-2"])]) == "not-a-member"
    assert refused(follow, 2, model=first.task_fields()["model"] | {"input_mean": [0.25]}) == "wrong-base"
    assert refused(follow, fresh=None) == "wrong-base"
    assert refused(follow, fresh=model(8)) == "wrong-base"  # The task is there now, but not with that first model.
    assert refused(withdraw, first, "client-1", sequence=2) == "finished"


def test_who_may_withdraw_whom(history):
    history.start()
    assert refused(withdraw, history, "client-1", by="client-0") == "not-the-owner"
    assert refused(withdraw, history, "server") == "malformed"
    assert refused(withdraw, history, "client-1", sequence=2) == "stale-membership"
    history.change_members("nodeRemove", member_id="client-1")
    history.all_publish()
    history.publish_global(cohort=[])
    assert refused(history.finish, reason="withdrawal") == "stop-rule"
    withdraw(history, "client-1")
    assert refused(withdraw, history, "client-1", by="server", sequence=2) == "conflict"
    history.finish(reason="withdrawal")


@pytest.mark.parametrize(("has_withdrawn", "verdict"), [(True, "valid"), (False, "invalid")])
def test_only_a_withdrawal_lets_a_task_end_early(history, has_withdrawn, verdict):
    history.start().all_publish()
    if has_withdrawn:
        withdraw(history, "client-1")
    else:
        assert refused(history.publish_global, cohort=[], on_withdrawal=True) == "stop-rule"
    history.publish_global(cohort=[], on_withdrawal=has_withdrawn)
    assert codes(history)[0] == verdict


@pytest.mark.parametrize("reason", ["absent", "unreachable"])
@pytest.mark.parametrize("has_withdrawn", [True, False])
def test_a_silo_that_withdraws_in_an_open_round_is_not_suspected_for_it(history, reason, has_withdrawn):
    history.start().all_publish()
    if has_withdrawn:
        withdraw(history, "client-1")
    history.publish_global(excluded={"client-1": reason})
    assert any(kind == "suspicion" for kind, _ in codes(history)[1]) != has_withdrawn


@pytest.mark.parametrize("fault", ["false model", "no models"])
def test_nothing_is_said_to_be_gone_unless_each_round_since_was_confirmed(first, follow, fault):
    withdraw(first, "client-2")
    second = follow(2)
    second.all_publish()
    second.publish_global(first.weights[first.opening["sha256"]] if fault == "false model" else None)
    if fault == "no models":
        for file in first.nodes.glob("*/models/*"):
            file.unlink()
    assert {kind for kind, code in codes(second)[1] if code == "withdrawn"} == {"unchecked"}
