"""dnc, signguard, robust-lr, lasa and deepsight in real rounds, and the audit of them."""

import pytest

import fedwitness
from fedwitness.errors import BadSetting
from tests.support.in_process import play
from tests.support.running import write

ATTACKERS = ["client-0", "client-1"]
ONE_LABEL = {"name": "label-flip", "target": 0, "clients": ATTACKERS}
DEEPSIGHT = {"name": "deepsight", "samples": 50, "cluster_size": 2}


def closing_records(folder):
    return [entry for entry in fedwitness.ledger(folder) if entry.get("included")]


@pytest.mark.parametrize("rule", [{"name": "dnc", "faulty": 2}, "signguard", "robust-lr", "lasa", DEEPSIGHT], ids=str)
def test_only_the_round_in_which_the_server_cheats_gives_a_proof(rule, tmp_path):
    cheat = {"name": "replace-global", "from_round": 2}
    attacks = [ONE_LABEL, {"name": "scale", "factor": 5, "clients": ATTACKERS}, cheat]
    played = play(tmp_path, rounds=2, clients={"count": 7}, server={"aggregator": rule}, attacks=attacks)
    report = played.audit()
    assert [(f.code, f.node_id, f.round_id) for f in report.findings if f.kind == "proof"] == [
        ("wrong-aggregate", "server", 2)
    ]
    first = closing_records(tmp_path)[0]
    if rule not in ("robust-lr", "lasa"):
        assert set(ATTACKERS) <= first["excluded"].keys()
    if rule is DEEPSIGHT:
        assert "run the models" in next(note.message for note in report.notes if note.code == "server-data")
        next((tmp_path / "nodes/server").rglob(f"{first['scores_sha256']}*")).unlink()
        assert any("file of scores" in finding.message for finding in played.audit().unchecked)


LEARNER = """
import numpy as np

class Learner:
    def get_parameters(self): return [np.zeros((10, 2))]
    def set_parameters(self, weights): pass
    def train(self, x, y): pass
    def evaluate(self, x, y): return 1.0, 0.5
"""


def test_deepsight_is_refused_where_it_cannot_work(tmp_path):
    def refusal(rule="deepsight", **keys):
        with pytest.raises(BadSetting, match="deepsight cannot run") as error:
            play(tmp_path, server={"aggregator": rule}, **keys)
        return str(error.value)

    assert "3.weight" in refusal({"name": "deepsight", "layer": "head"})
    assert "PyTorch or Keras" in refusal(model=f"{write(tmp_path / 'own.py', LEARNER)}:Learner")
    table = write(tmp_path / "t.csv", "a,y\n" + "".join(f"{n},{n / 7}\n" for n in range(60)))
    assert "classification" in refusal(objective="regression", data={"name": "csv", "path": str(table), "label": "y"})
