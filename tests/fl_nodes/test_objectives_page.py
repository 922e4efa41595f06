"""The examples of docs/objectives.md, and each objective with its default model, through a real server and clients."""

import re

import numpy as np
import pytest
import yaml

from tests.support.in_process import play
from tests.support.running import ROOT, write

PAGE = (ROOT / "docs" / "objectives.md").read_text()


def example(language, number):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[number]


def test_a_run_stops_at_the_chosen_metric(tmp_path):
    played = play(tmp_path, **yaml.safe_load(example("yaml", 0)), rounds=20, clients={"count": 3, "steps": 12})
    *earlier, last = (event.scores["auc"] for event in played.rounds)
    assert max(earlier) < 0.95 <= last and played.rounds[-1].accuracy < 0.95


def test_the_own_objective_trains_and_audits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "focal.py", example("python", 0))
    played = play(tmp_path, **yaml.safe_load(example("yaml", 2)))
    first, *_, last = played.rounds
    assert last.loss < first.loss and last.scores["top_2"] > max(first.scores["top_2"], last.accuracy)
    assert played.audit().verdict == "valid"


@pytest.mark.parametrize("objective", ["regression", "multi-label", "next-token"])
def test_each_objective_learns_with_its_default_model(objective, tmp_path):
    if objective == "next-token":
        data = {"name": "text", "path": str(write(tmp_path / "text.txt", "to be or not " * 100)), "length": 8}
    else:
        x = np.random.default_rng(0).normal(size=(200, 4))
        np.savez(tmp_path / "rows.npz", x=x, y=x[:, :2] > 0 if objective == "multi-label" else 100 * x[:, 0] + 500)
        data = {"name": "npz", "path": str(tmp_path / "rows.npz")}
    clients = {"count": 2, "steps": 5, "optimizer": "adam", "learning_rate": 0.003}
    played = play(tmp_path, objective=objective, data=data, clients=clients)
    assert played.rounds[-1].loss < 0.8 * played.rounds[0].loss and played.audit().verdict == "valid"
