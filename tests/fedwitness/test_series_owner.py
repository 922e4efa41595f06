"""On a shared channel anyone may create tasks, but not in another's series."""

import pytest

from fedwitness.chaincode.refusal import Refusal
from tests.support.history import History, member


@pytest.mark.parametrize("task_id", ["task.2", "task.survey-1", "task.3.survey-2"])
def test_only_the_owner_of_a_series_creates_its_further_ids(history, consortium, task_id):
    history.create()
    stranger = History(history.ledger, consortium, history.nodes, task_id)
    fields = stranger.task_fields(**member(consortium.clients["client-9"]))
    with pytest.raises(Refusal, match="only the owner of task may create"):
        stranger.send("client-9", "taskCreate", fields)


def test_nobody_takes_a_later_id_before_the_series_has_begun(history):
    history.task_id = "task.2"
    with pytest.raises(Refusal, match="cannot come before task"):
        history.create()
