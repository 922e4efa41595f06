"""What a deployed gateway lets through to its ledger."""

from types import SimpleNamespace

import pytest

from fedwitness.chaincode.refusal import Refusal
from fedwitness.deployment.gateway import _ConsortiumLedger
from fedwitness.deployment.status import Status
from tests.support.history import History


def test_only_the_owner_opens_an_id_and_only_in_its_series(ledger, consortium, tmp_path):
    admission = SimpleNamespace(task_id="task", server_key=consortium.server.identity.public_key)
    guarded = _ConsortiumLedger(ledger, admission, Status(SimpleNamespace(role="gateway", name="gateway")), set())
    for task_id in "task", "task.2", "task.2.survey-1":
        history = History(guarded, consortium, tmp_path, task_id)
        thief = {"node_id": "client-0", "public_key": consortium.clients["client-0"].identity.public_key, "members": []}
        with pytest.raises(Refusal, match="only its owner creates"):
            history.send("client-0", "taskCreate", history.task_fields(**thief))
        with pytest.raises(Refusal, match="only its owner creates"):
            history.send("client-0", "roundDecline", {"round_id": 1, "reason": "by-choice"})
        history.create().join("client-0")
    with pytest.raises(Refusal, match="serves only task"):
        History(guarded, consortium, tmp_path, "other.2").create()
