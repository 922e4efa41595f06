"""Changes of keys and addresses, through each ledger."""

import pytest

from fedwitness.chaincode import records
from tests.chaincode.test_contract import history, ledger, refused  # noqa: F401
from tests.support.history import ADDRESS, member
from tests.support.key_changes import change_key, consent_of, new_key, replace_key

# ruff: noqa: F811


@pytest.mark.parametrize("consent", [True, False])
def test_the_old_key_loses_its_rights_within_the_round_and_its_records_stay(history, refused, ledger, consent):
    history.start().publish_local("client-0")
    replace_key(history, "client-0", consent=consent)
    old, _ = replace_key(history, "client-1", consent=consent)
    with refused("retired-key"):
        history.send("client-1", "metadataPublish", history.local_fields("client-1"), signer=old)
    with refused("retired-key"):
        ledger.evaluate("taskGet", {"task_id": history.task_id}, old.identity)
    history.all_publish()
    history.publish_global()
    assert history.opening["included"] == ["client-0", "client-1", "client-2"]
    history.play_to_the_end()
    old, _ = replace_key(history, "client-2", consent=consent)
    with refused("retired-key"):
        ledger.evaluate("taskGet", {"task_id": history.task_id}, old.identity)
    assert len(history.ask("client-2", "taskGet")["changes"]) == 3


def test_a_revoked_name_gets_a_new_key_later_and_no_retired_key_comes_back(history, refused):
    old, new = history.start().signers["client-0"], new_key(history, "client-0")
    change_key(history, old, None)
    with refused("retired-key"):
        history.publish_local("client-0")
    with refused("conflict"):
        change_key(history, old, None)
    with refused("bad-signature"):  # A thief could have signed it.
        change_key(history, old, new, consent=consent_of(history, old, new))
    change_key(history, old, new)
    history.publish_local("client-0")
    with refused("conflict"):
        change_key(history, new, old)
    with refused("conflict"):
        change_key(history, old, new_key(history, "client-0"))
    with refused("conflict"):
        history.change_members("nodeAdmit", member=member(old) | {"node_id": "another"})


def test_what_a_change_of_key_must_show(history, refused):
    old, new, other = history.start().signers["client-0"], *(new_key(history, "client-0") for _ in range(2))
    good = consent_of(history, old, new)
    for reason, changes in [
        ("not-the-owner", {"by": "client-0"}),
        ("bad-signature", {"consent": consent_of(history, old, other)}),
        ("bad-signature", {"consent": good | {"by_new_key": good["by_old_key"]}}),
        ("bad-signature", {"consent": good | {"by_old_key": good["by_new_key"]}}),
        ("closed-round", {"last_round": None}),
        ("future-round", {"last_round": 2}),
        ("stale-membership", {"sequence": 2}),
        ("malformed", {"member_id": "server"}),
    ]:
        with refused(reason):
            change_key(history, old, new, **changes)
    change_key(history, other, new)  # It states an earlier change, and pins nothing.
    with refused("not-a-member"):
        history.publish_local("client-0")


def test_an_address_changes_as_a_digest(history, refused):
    def move(node, sequence, **changes):
        private = {"address": f"203.0.113.{sequence}:1", "salt": "ef" * 32}
        fields = {"sequence": sequence, "address_sha256": records.digest_of(private)}
        history.send(node, "nodeMove", fields, private | changes)

    history.create().join("server")
    with refused("not-joined"):
        move("client-0", 1)
    history.join("client-0")
    assert history.ask("client-0", "dataGet", node_id="server") == {"address": ADDRESS}
    with refused("malformed"):
        move("client-0", 1, address="203.0.113.9:1")
    with refused("conflict"):
        move("client-0", 2)
    for node, sequence in ("client-0", 1), ("client-0", 2), ("server", 1):
        move(node, sequence)
    assert history.ask("server", "dataGet", node_id="client-0") == {"address": "203.0.113.2:1"}
    assert history.ask("client-0", "dataGet", node_id="server") == {"address": "203.0.113.1:1"}
    with refused("not-the-owner"):
        history.ask("client-1", "dataGet", node_id="client-0")
