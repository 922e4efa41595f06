"""A secure run gives the plain run's models but for rounding, and refuses before training what it cannot do."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwitness
from fedwitness.chaincode.records import Tensor
from fedwitness.deployment.enrolment import fingerprint
from fedwitness.deployment.runtime import DeployedClient
from fedwitness.errors import BadSetting
from fedwitness.fl_nodes.nodes.runtime import ClientRuntime
from fedwitness.network.consortium import open_consortium
from fedwitness.scenarios.secure_checks import check_model_size
from tests.support.in_process import play
from tests.support.running import first_scenario, write

NORMALISED = """
    from torch import nn

    def build():
        frozen = nn.Linear(784, 12).requires_grad_(False)
        return nn.Sequential(nn.Flatten(), frozen, nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 10))
"""
OWN = """
    import fedwitness

    class Halving(fedwitness.Algorithm):
        def server_step(self, context):
            return context.aggregate() / 2

    class HalvingSums(Halving):
        works_on_sums = True

    def first(clients, size, context):
        return clients[:size]
"""
UNEVEN = {"data": {"samples_per_client": 60, "partition": {"name": "dirichlet", "alpha": 1.0}}, "rounds": 2}


def final_model(played):
    return load_file(played.folder / "nodes/server/models" / f"{played.finish.sha256}.safetensors")


@pytest.mark.parametrize(
    ("keys", "secure"),
    [
        ({"model": "normalised.py:build", "algorithm": {"name": "fedprox", "mu": 0.1}}, True),
        ({"server": {"optimizer": "momentum", "weighting": "equal"}, "clients": {"count": 5}}, {"groups": 2}),
        ({"defenses": [{"name": "client-dp", "max_norm": 10, "noise_multiplier": 0.5}], "rounds": 1}, True),
        ({"algorithm": "own.py:HalvingSums", "clients": {"count": 5, "per_round": 3}}, True),
    ],
    ids=["buffers", "groups-and-momentum", "client-dp", "own-algorithm"],
)
def test_a_secure_run_equals_the_plain_one(tmp_path, monkeypatch, keys, secure):
    monkeypatch.chdir(write(tmp_path / "normalised.py", NORMALISED).parent)
    write(tmp_path / "own.py", OWN)
    plain = play(tmp_path / "plain", **UNEVEN | keys)
    hidden = play(tmp_path / "secure", **UNEVEN | keys, secure_aggregation=secure)
    for name, values in final_model(plain).items():
        np.testing.assert_allclose(
            final_model(hidden)[name], values, rtol=1e-5, atol=5e-6 if "defenses" in keys else 5e-7
        )
    for ours, theirs in zip(hidden.rounds, plain.rounds, strict=True):
        assert ours.included == theirs.included != []
        assert ours.reported_test_accuracy == pytest.approx(theirs.reported_test_accuracy, abs=0.02)
    assert hidden.audit().verdict == "valid"


def test_new_keys_give_the_same_model_and_no_plain_update_is_stored(tmp_path):
    one, other = (play(tmp_path / name, rounds=2, secure_aggregation=True) for name in "ab")
    assert one.finish.sha256 == other.finish.sha256
    files = [{file.name: file for file in run.folder.glob("nodes/client-*/models/*")} for run in (one, other)]
    assert len(files[0]) == 6 and not files[0].keys() & files[1].keys()
    assert all(list(load_file(file)) == ["masked"] for file in files[0].values())


def test_a_robust_rule_acts_on_the_groups_means(tmp_path):
    keys = {"clients": {"count": 6}, "attacks": [{"name": "noise", "clients": ["client-4"], "std": 1.0}], "rounds": 2}
    played = play(tmp_path, **keys, secure_aggregation={"groups": 3}, defenses=[], server={"aggregator": "median"})
    assert max(np.abs(values).max() for values in final_model(played).values()) < 0.5
    limited = play(tmp_path / "limited", **keys, secure_aggregation={"groups": 3, "max_norm": 10})
    assert limited.rounds[0].excluded == dict.fromkeys(["client-1", "client-4"], "filtered:max-norm")


def test_a_round_is_skipped_rather_than_give_one_clients_model(tmp_path):
    played = play(tmp_path, lambda caller, holder, path: holder in ("client-0", "client-1"), secure_aggregation=True)
    assert played.rounds[0].excluded == {
        "client-0": "unreachable",
        "client-1": "unreachable",
        "client-2": "too-few-to-sum",
    }
    assert len({one.sha256 for one in played.rounds}) == 1 and played.rounds[0].skipped == "too-few-clients"


def test_a_blocked_vector_is_fetched_through_a_mirror(tmp_path):
    def is_blocked(caller, holder, path):
        return (caller, holder) == ("server", "client-0")

    played = play(tmp_path, is_blocked, rounds=1, secure_aggregation=True, defenses=["reroute"])
    assert len(played.rounds[0].included) == 3 and played.audit().verdict == "valid"


def test_a_client_shares_no_sum_with_a_key_that_is_not_its_peer(tmp_path, monkeypatch):
    keys = open_consortium(tmp_path / "keys", ["client-0", "client-1", "client-2"]).clients
    silo = DeployedClient([fingerprint(keys[name].identity.public_key) for name in ("client-0", "client-1")])
    monkeypatch.setattr(ClientRuntime, "accepts_peer", lambda _, key: silo.accepts_peer(key))
    played = play(tmp_path, rounds=1, secure_aggregation=True)
    assert played.rounds[0].excluded == {"client-0": "withdrew", "client-1": "withdrew", "client-2": "too-few-to-sum"}
    report = played.audit()
    assert report.findings == [] and {"not-a-peer", "nothing-trained"} <= {note.code for note in report.notes}


def test_a_model_whose_sum_would_not_fit_in_a_file_is_refused():
    tensor = Tensor(name="w", shape=[500_000_001], dtype="float32", buffer=False)
    with pytest.raises(BadSetting, match="at most 500,000,000"):
        check_model_size(first_scenario({"secure_aggregation": True}), [tensor])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": "scaffold"}, "algorithm: scaffold"),
        ({"algorithm": "fednova"}, "algorithm: fednova"),
        ({"algorithm": "own.py:Halving"}, "works_on_sums"),
        ({"server": {"selector": "own.py:first"}}, "server.selector"),
        ({"server": {"aggregator": "median"}}, "median needs single updates.*groups"),
        ({"defenses": ["norm-clip"]}, "norm-clip needs single updates"),
        ({"defenses": ["server-dp"], "secure_aggregation": {"groups": 3}}, "server-dp needs each"),
        ({"defenses": ["quarantine"], "secure_aggregation": {"groups": 3}}, "quarantine needs each"),
        ({"defenses": [{"name": "upsample"}]}, "upsample"),
        ({"server": {"aggregator": "median"}, "secure_aggregation": {"groups": 2}}, "Set more groups"),
        ({"clients": {"count": 1}}, "at least 2 clients"),
        ({"clients": {"count": 1025}}, "at most 1024"),
        ({"secure_aggregation": {"groups": 4}}, "4 groups of 2 need 8"),
        ({"secure_aggregation": {"min_clients": 1}}, "secure_aggregation.min_clients"),
        ({"secure_aggregation": "perhaps"}, "write true, false"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(write(tmp_path / "own.py", OWN).parent)
    with pytest.raises(fedwitness.InputError, match=message):
        first_scenario({"clients": {"count": 6}, "secure_aggregation": True} | keys)
