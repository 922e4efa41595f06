"""The contract through each ledger: each rule refuses with its own reason, and writes nothing."""

import uuid
from contextlib import contextmanager

import pytest

from fedwitness.chaincode.refusal import Refusal
from tests.support.history import ADDRESS, History, member, model


@pytest.fixture(params=["embedded", "fabric"])
def ledger(request, ledger):
    return request.getfixturevalue("fabric_ledger") if request.param == "fabric" else ledger


@pytest.fixture
def history(ledger, consortium, tmp_path):
    return History(ledger, consortium, tmp_path / "nodes", uuid.uuid4().hex)


@pytest.fixture
def refused(ledger):
    @contextmanager
    def expect(reason):
        before = ledger.last_block
        with pytest.raises(Refusal) as caught:
            yield
        assert (caught.value.reason, ledger.last_block) == (reason, before), caught.value

    return expect


def test_a_whole_task_is_accepted(history):
    history.start().play_to_the_end()
    assert history.ask("client-0", "taskGet")["finish"]["fields"]["round_id"] == 3


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"round_id": 2}, "future-round"),
        ({"base_sha256": "0" * 64}, "wrong-base"),
        ({"base_sha256": None}, "wrong-base"),
        ({"num_samples": 11}, "too-many-samples"),
        ({"num_samples": 10**9}, "too-many-samples"),
        ({"task_id": "other"}, "no-task"),
        ({"num_samples": -1}, "malformed"),
        ({"num_samples": True}, "malformed"),
        ({"num_samples": "10"}, "malformed"),
        ({"round_id": 0}, "malformed"),
        ({"test_accuracy": 1.5}, "malformed"),
        ({"training_loss": 1e18}, "malformed"),
        ({"sha256": "../../private"}, "malformed"),
        ({"weights_file": "../model.safetensors"}, "malformed"),
        ({"size": 2**40}, "malformed"),
        ({"values": [0.5]}, "malformed"),
        ({"hyperparameters": {"note": "x" * 257}}, "malformed"),
        ({"hyperparameters": {"nested": {"a": 1}}}, "malformed"),
        ({"hyperparameters": {f"k{n}": n for n in range(33)}}, "malformed"),
    ],
)
def test_a_bad_local_record_is_refused(history, refused, change, reason):
    history.start()
    with refused(reason):
        history.publish_local("client-0", **change)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"round_id": 1}, "conflict"),
        ({"round_id": 3, "cohort": []}, "future-round"),
        ({"base_sha256": "0" * 64}, "wrong-base"),
        ({"included": ["client-0", "client-1"]}, "unaccounted"),
        ({"included": ["client-0", "client-1", "client-2", "client-3"]}, "unaccounted"),
        ({"included": ["client-1", "client-0", "client-2"]}, "malformed"),
        ({"excluded": {"client-0": "declined"}}, "unaccounted"),
        ({"excluded": {"client-0": "disliked"}}, "malformed"),
        ({"inputs_sha256": "0" * 64}, "unaccounted"),
        ({"cohort": ["client-0", "client-0"]}, "malformed"),
        ({"cohort": ["client-9"]}, "not-a-member"),
        ({"cohort": ["server"]}, "not-a-member"),
        ({"membership": 1}, "stale-membership"),
        ({"min_clients": 2}, "malformed"),
    ],
)
def test_a_bad_global_record_is_refused(history, refused, change, reason):
    history.start().all_publish()
    with refused(reason):
        history.publish_global(**change)


def test_the_server_cannot_include_a_client_that_declined(history, refused):
    history.start().decline("client-0")
    history.all_publish()
    fields = history.global_fields(excluded={"client-0": "declined"})
    with refused("unaccounted"):
        history.send("server", "metadataPublish", fields | {"excluded": {}, "included": fields["cohort"]})


def test_only_the_owner_publishes_global_models(history, refused):
    history.start().all_publish()
    with refused("not-the-owner"):
        history.send("client-0", "metadataPublish", history.global_fields())


def test_a_node_cannot_sign_for_another(history, refused):
    fields = history.start().local_fields("client-0")
    with refused("wrong-signer"):
        history.send("client-0", "metadataPublish", fields, signer=history.signers["client-1"])


def test_an_edited_or_borrowed_envelope_is_refused(history, ledger, refused):
    envelope = history.start().seal("client-0", "metadataPublish", history.local_fields("client-0"))
    with refused("bad-signature"):
        ledger.submit(envelope | {"fields": envelope["fields"] | {"test_accuracy": 1.0}})
    with refused("wrong-ledger"):
        ledger.submit(envelope | {"ledger_id": "0" * 64})


def test_a_non_member_can_neither_write_nor_read(history, refused):
    history.start()
    with refused("not-a-member"):
        history.join("client-3")
    with refused("not-a-member"):
        history.publish_local("client-3")
    for method, params in [
        ("taskGet", {}),
        ("metadataGet", {}),
        ("dataGet", {"node_id": "server", "round_id": 1}),
    ]:
        with refused("not-a-member"):
            history.ask("client-3", method, **params)


def test_the_right_name_with_another_key_is_no_member(history, refused):
    pinned_elsewhere = member(history.signers["client-3"]) | {"node_id": "client-0"}
    history.create(members=[pinned_elsewhere])
    with refused("not-a-member"):
        history.join("client-0")


def test_the_same_record_again_changes_nothing_and_another_is_refused(history, ledger, refused):
    first = history.start().publish_local("client-0")
    assert history.publish_local("client-0") == first
    assert ledger.last_block == first.block
    with refused("conflict"):
        history.publish_local("client-0", model(99))
    with refused("conflict"):
        history.decline("client-0")


def test_a_retry_succeeds_after_the_close_but_a_late_record_does_not(history, refused):
    history.start()
    early, late = history.local_fields("client-0"), history.local_fields("client-1")
    first = history.publish_local("client-0")
    history.publish_global(excluded={"client-1": "absent", "client-2": "absent"})
    assert history.send("client-0", "metadataPublish", early) == first
    with refused("closed-round"):
        history.send("client-1", "metadataPublish", late)


def test_a_client_outside_the_cohort_is_refused(history, refused):
    history.start(cohort_rule={"name": "uniform", "size": 1, "seed": "ab" * 32})
    with refused("not-in-cohort"):
        history.publish_local(min(history.roster.clients.keys() - set(history.opening["cohort"])))


def test_joining(history, refused):
    history.create()
    with refused("too-many-samples"):
        history.join("client-0", num_samples=10**9)
    with refused("wrong-base"):
        history.join("client-0", task_tx_id="0" * 64)
    with refused("malformed"):
        history.join("client-0", address_sha256="0" * 64)
    history.join("client-0")
    with refused("conflict"):
        history.join("client-0", num_samples=20)
    history.join("server")
    history.publish_global(model(0))
    with refused("not-joined"):
        history.publish_local("client-1")


def test_a_task_is_created_once_by_the_key_that_it_names(history, refused):
    with refused("wrong-signer"):
        history.create(public_key=history.signers["client-0"].identity.public_key)
    with refused("malformed"):
        history.create(members=[member(history.signers["client-0"])] * 2)
    history.create()
    with refused("conflict"):
        history.create(rounds=7)


def test_membership_changes_hold_from_the_next_round(history, refused):
    history.start()
    history.change_members("nodeAdmit", member=member(history.signers["client-3"]))
    history.change_members("nodeRemove", member_id="client-0")
    history.join("client-3")
    with refused("not-in-cohort"):
        history.publish_local("client-3")
    history.all_publish()
    with refused("stale-membership"):
        history.publish_global(membership=1)
    with refused("not-a-member"):
        history.publish_global(cohort=["client-0"])
    history.publish_global()
    assert history.opening["included"] == ["client-0", "client-1", "client-2"]
    assert history.opening["cohort"] == ["client-1", "client-2", "client-3"]
    with refused("not-a-member"):
        history.ask("client-0", "metadataGet")
    history.play_to_the_end()


def test_only_the_owner_changes_membership_and_only_in_sequence(history, refused):
    history.start()
    with refused("not-the-owner"):
        history.send("client-0", "nodeRemove", {"sequence": 1, "member_id": "client-1"})
    with refused("stale-membership"):
        history.change_members("nodeRemove", member_id="client-1", sequence=2)
    with refused("not-a-member"):
        history.change_members("nodeRemove", member_id="server")
    with refused("conflict"):
        history.change_members("nodeAdmit", member=member(history.signers["client-1"]))


def test_a_task_ends_only_by_its_stop_rule(history, refused):
    history.start(stop_at_accuracy=0.9)
    with refused("wrong-base"):
        history.finish()
    history.all_publish()
    history.publish_global(cohort=[])
    with refused("stop-rule"):
        history.finish(reason="rounds")
    with refused("stop-rule"):
        history.finish(reason="accuracy", accuracy=0.89)
    history.finish(reason="accuracy", accuracy=0.9)
    with refused("finished"):
        history.publish_global()


def test_no_round_opens_past_the_last(history, refused):
    history.start(rounds=1).all_publish()
    with refused("stop-rule"):
        history.publish_global(cohort=["client-0"])


def test_a_child_task_starts_from_the_model_that_it_names(history, ledger, consortium, refused):
    history.start()
    parent = {
        "task_id": history.task_id,
        "round_id": 1,
        "sha256": history.opening["sha256"],
        "reason": "a repair",
    }
    child = History(ledger, consortium, history.nodes, f"{history.task_id}-child")
    with refused("wrong-base"):
        child.create(parent=parent | {"round_id": 2})
    child.create(parent=parent).join("server")
    with refused("wrong-base"):
        child.publish_global(model(5))
    child.publish_global(model(0))


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({"role": "global"}, [(1, "server"), (2, "server"), (3, "server")]),
        ({"node_id": "client-1"}, [(1, "client-1"), (2, "client-1")]),
        ({"round_id": 2, "role": "local"}, [(2, "client-0"), (2, "client-1"), (2, "client-2")]),
        ({"round_id": 1, "node_id": "client-2"}, [(1, "client-2")]),
        ({"round_id": 3}, [(3, "server")]),
        ({"round_id": 1, "node_id": "server", "role": "local"}, []),
        ({"round_id": 4}, []),
    ],
)
def test_metadata_is_searched_by_task_round_node_and_role(history, ledger, consortium, search, expected):
    history.start().play_to_the_end()
    History(ledger, consortium, history.nodes, f"{history.task_id}-2").start()
    found = history.ask("client-0", "metadataGet", **search)["records"]
    assert [(e["fields"]["round_id"], e["fields"]["node_id"]) for e in found] == expected


def test_an_address_goes_only_to_a_node_with_the_right_to_the_model(history, refused):
    history.start().publish_local("client-0")
    assert history.ask("client-1", "dataGet", round_id=1, node_id="server") == {"address": ADDRESS}
    assert history.ask("server", "dataGet", round_id=1, node_id="client-0") == {"address": ADDRESS}
    with refused("no-right"):
        history.ask("client-1", "dataGet", round_id=1, node_id="client-0")
    with refused("no-model"):
        history.ask("server", "dataGet", round_id=1, node_id="client-1")


def test_a_repair_closes_its_parents_round_again_without_the_clients_that_it_names(history, consortium, refused):
    history.start().all_publish()
    child = History(history.ledger, consortium, history.nodes, f"{history.task_id}-repair")
    child.opening, child.answers, child.weights = history.opening, history.answers, history.weights
    parent = {"task_id": history.task_id, "round_id": 1, "sha256": history.opening["sha256"], "reason": "noise"}
    parent["without"] = ["client-1"]
    with refused("future-round"):
        child.create(parent=parent)
    with refused("unaccounted"):
        history.publish_global(excluded={"client-1": "removed"})
    history.publish_global()
    with refused("wrong-base"):
        child.create(parent=parent, aggregator={"name": "median"})
    with refused("not-a-member"):
        child.create(parent=parent, members=[member(consortium.clients["client-9"]) | {"node_id": "client-0"}])
    child.create(parent=parent).join("server")
    for excluded in {}, {"client-1": "absent"}, {"client-0": "removed", "client-1": "removed"}:
        with refused("unaccounted"):
            child.publish_global(excluded=excluded)
    with refused("closed-round"):
        child.publish_global(excluded={"client-1": "removed"}, round_id=1)
    child.publish_global(excluded={"client-1": "removed"})


def at_the_final_model(history, **task):
    history.start(**task).all_publish()
    history.publish_global(cohort=[])


@pytest.mark.parametrize(("higher_is_better", "too_poor", "good"), [(True, -2.51, 0.0), (False, -2.49, -7.0)])
@pytest.mark.parametrize("exactly", [True, False])
def test_a_task_ends_on_a_score_as_good_as_its_target(history, refused, higher_is_better, too_poor, good, exactly):
    objective = {"name": "own", "targets": "numbers", "metric": "gain", "higher_is_better": higher_is_better}
    at_the_final_model(history, objective=objective, stop_at=-2.5)
    for score in too_poor, None:
        with refused("stop-rule"):
            history.finish(reason="score", accuracy=1.0, score=score)
    with refused("stop-rule"):
        history.finish(reason="accuracy", accuracy=1.0, score=good)
    history.finish(reason="score", accuracy=None, score=-2.5 if exactly else good)
    assert history.ask("client-0", "taskGet")["finish"]["fields"]["reason"] == "score"


def test_a_target_of_zero_is_a_target(history, refused):
    objective = {"name": "regression", "targets": "numbers", "metric": "rmse", "higher_is_better": False}
    at_the_final_model(history, objective=objective, stop_at=0.0)
    with refused("stop-rule"):
        history.finish(reason="score", score=0.1)
    history.finish(reason="score", score=0.0)


def test_a_missing_accuracy_or_target_meets_no_stop_rule(history, refused):
    at_the_final_model(history, stop_at_accuracy=0.0)
    with refused("stop-rule"):
        history.finish(reason="accuracy", accuracy=None)
    with refused("stop-rule"):
        history.finish(reason="score", score=1.0)
    with refused("stop-rule"):
        history.finish(reason="rounds", accuracy=None)


def test_a_task_ends_after_its_rounds_with_no_accuracy(history):
    at_the_final_model(history, rounds=1)
    history.finish(reason="rounds", accuracy=None)
    assert history.ask("client-0", "taskGet")["finish"]["fields"]["accuracy"] is None


NEW = {"from_round": 2, "num_samples": 40, "commitment_sha256": "11" * 32}


def naming(commitment=NEW["commitment_sha256"]):
    return {"provenance": {"commitment_sha256": commitment, "global_tx_id": "22" * 32}}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"from_round": 1}, "closed-round"),
        ({"from_round": 3}, "stop-rule"),
        ({"num_samples": 1001}, "too-many-samples"),
        ({"commitment_sha256": "secret"}, "malformed"),
    ],
)
def test_a_bad_commitment_is_refused(history, refused, change, reason):
    history.start()
    with refused(reason):
        history.send("client-0", "nodeCommit", NEW | change)


def test_a_client_commits_after_it_joins_and_once_for_a_round(history, refused):
    history.create()
    with refused("not-joined"):
        history.send("client-0", "nodeCommit", NEW)
    history.join("client-0", commitment_sha256="33" * 32)
    history.send("client-0", "nodeCommit", NEW)
    for change, reason in (
        ({"commitment_sha256": "44" * 32}, "closed-round"),
        ({"from_round": 1}, "conflict"),
        ({"from_round": 1, "commitment_sha256": "33" * 32}, "conflict"),
    ):
        with refused(reason):
            history.send("client-0", "nodeCommit", NEW | change)


def test_more_samples_count_from_the_round_of_their_commitment(history, refused):
    history.start().send("client-0", "nodeCommit", NEW)
    with refused("too-many-samples"):
        history.publish_local("client-0", num_samples=40, **naming())
    history.all_publish()
    history.publish_global()
    for claim in {"num_samples": 40}, {"num_samples": 41} | naming(), {"num_samples": 40} | naming("55" * 32):
        with refused("too-many-samples"):
            history.publish_local("client-0", **claim)
    history.publish_local("client-0", num_samples=40, **naming())
