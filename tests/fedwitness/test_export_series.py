"""The card of a model that went through several tasks."""

import fedwitness
from tests.support.history import History


def test_the_card_tells_where_a_later_task_started(history, consortium, tmp_path):
    encoding = {"classes": 2, "meaning": [], "feature_mean": [], "feature_std": []}
    spec = history.task_fields()["model"] | {"input_shape": [2], "encoding": encoding}
    history.start(model=spec, rounds=2).play_to_the_end()
    second, last = History(history.ledger, consortium, history.nodes, "task.2"), history.opening["sha256"]
    second.weights = history.weights
    parent = {"task_id": "task", "round_id": 3, "sha256": last, "reason": "the last model"}
    follows = {"task_id": "task", "withdrawn": []}
    second.start(history.weights[last], model=spec, rounds=2, parent=parent, follows=follows).play_to_the_end()
    model = fedwitness.export(history.nodes.parent, tmp_path / "model")
    card = (model.folder / "README.md").read_text()
    assert "after 4 rounds" in card and "`task.2` started from the result of round 2 of `task`" in card
    assert "These are the rules of the last task" in card
    assert fedwitness.verify(model, history.nodes.parent)
