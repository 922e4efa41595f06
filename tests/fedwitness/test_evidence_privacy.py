"""What evidence says about privacy: the declared ε, and the sums that give a client away."""

import json

import pytest
from typer.testing import CliRunner

import fedwitness
from fedwitness.fl_nodes.defenses.accounting import NoisySteps, epsilon_of
from fedwitness.terminal.cli import app
from tests.support.history import model
from tests.support.in_process import play

SKEWED = """
import numpy as np

class Skewed:
    def __call__(self, *given):
        return np.split(np.arange(400), [380, 390])
"""


def test_dp_sgd_shows_its_epsilon_from_the_ledger_and_the_sums_that_differ(tmp_path):
    run, out = tmp_path / "run", tmp_path / "evidence"
    clients = {"count": 3, "decline": [{"clients": ["client-1"], "rounds": [2]}]}
    play(run, secure_aggregation=True, clients=clients, defenses=[{"name": "dp-sgd", "epsilon": 3}])
    listing = " ".join(CliRunner().invoke(app, ["evidence", str(run), "--out", str(out)]).output.split())
    manifest = json.loads((out / "evidence.json").read_text())
    privacy = manifest["privacy"]
    assert privacy["clients"]["client-1"]["epsilon"] < 2.99 < privacy["epsilon"] <= privacy["target_epsilon"] == 3
    (notice,) = manifest["notices"]
    assert notice.endswith("rounds 1 and 2 (client-1), rounds 2 and 3 (client-1).")
    (out / "evidence.json").write_text(json.dumps(manifest | {"privacy": privacy | {"epsilon": 0.1}}))
    page = fedwitness.report(out).read_text()
    for shown in listing, page:
        assert f"ε = {privacy['epsilon']:.4f} at δ = 1e-05. The target is ε = 3." in shown
        assert "what the clients declared. No audit can verify" in shown
    assert 'id="training"' not in page and "figures are means" not in page


@pytest.mark.parametrize(("name", "declarer"), [("client-dp", "clients"), ("server-dp", "server")])
def test_noise_on_the_updates_shows_its_epsilon(history, tmp_path, tmp_path_factory, name, declarer):
    history.start(defenses=[{"name": name, "parameters": {"noise_multiplier": 2.0}}]).all_publish()
    history.publish_global(model(5))
    out = tmp_path_factory.mktemp("evidence")
    listing = " ".join(CliRunner().invoke(app, ["evidence", str(tmp_path), "--out", str(out)]).output.split())
    assert f"ε = {epsilon_of(NoisySteps(1, 2.0), delta=1e-5):.4f} at δ = 1e-05. The task has no target." in listing
    assert f"what the {declarer} declared" in listing


@pytest.mark.parametrize("parameters", [{"delta": 7}, {"noise_multiplier": 0}, {"other": 1}])
def test_settings_that_cannot_be_accounted_for_give_no_epsilon(history, tmp_path, tmp_path_factory, parameters):
    history.start(defenses=[{"name": "client-dp", "parameters": parameters}]).all_publish()
    assert fedwitness.evidence(tmp_path, tmp_path_factory.mktemp("evidence")).manifest.privacy["epsilon"] is None


@pytest.mark.parametrize(("weighting", "noted"), [("samples", ["client-0 (round 1)."]), ("equal", [])])
def test_a_client_with_nearly_all_of_a_sums_weight_is_named(tmp_path, weighting, noted):
    (tmp_path / "own.py").write_text(SKEWED)
    data = {"partition": f"{tmp_path}/own.py:Skewed"}
    play(tmp_path / "run", rounds=1, secure_aggregation=True, data=data, server={"weighting": weighting})
    manifest = fedwitness.evidence(tmp_path / "run", tmp_path / "evidence").manifest
    assert [notice.partition("nine tenths of its weight: ")[2] for notice in manifest.notices] == noted
    assert manifest.privacy is None
