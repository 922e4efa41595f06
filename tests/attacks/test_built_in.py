"""Each built-in attack in a real run: what it does, what the ledger says, and what the audit finds."""

import numpy as np
import pytest

import fedwitness
from fedwitness.attacks.data.label_noise import LabelNoise
from tests.support.running import read_json


def exclusions(result):
    return [record["excluded"] for record in fedwitness.ledger(result, node="server")[1:]]


def acts(result, index=0):
    found = read_json(result.folder / "truth.json")["attacks"][index]["acts"]
    return [(act["round_id"], act["node_id"], act["action"]) for act in found if act["action"] != "read"]


def findings(result):
    return [(f.kind, f.code, f.node_id, f.round_id) for f in result.audit.findings]


@pytest.mark.parametrize("tls", [True, False])
def test_traffic_attacks_get_the_true_reason_and_no_proof(run, tls):
    def only_in(round_id, **attack):
        return {"clients": ["client-1"], "from_round": round_id, "to_round": round_id} | attack

    result = run(
        rounds=6,
        network={"tls": tls},
        server={"fetch_timeout": 2},
        attacks=[
            only_in(1, name="tamper"),
            only_in(2, name="drop"),
            only_in(3, name="drop", reset=True),
            only_in(4, name="delay", seconds=0.2),
            only_in(5, name="delay", seconds=60),
        ],
    )
    reasons = [
        "damaged" if tls else "wrong-digest",
        "fetch-timeout",
        "unreachable",
        None,
        "fetch-timeout",
        None,
    ]
    assert exclusions(result) == [{"client-1": reason} if reason else {} for reason in reasons]
    assert [acts(result, n) for n in range(5)] == [
        [(n + 1, "client-1", action)] for n, action in enumerate(["modify", "drop", "reset", "delay", "delay"])
    ]
    by_round = {n: ["transfer-failed", "link-failed"] for n in (1, 2, 3, 5)} | ({} if tls else {1: ["transfer-failed"]})
    assert findings(result) == [("suspicion", code, "client-1", n) for n, codes in by_round.items() for code in codes]
    assert (result.audit.verdict, result.summary["warnings"]) == ("valid", [])
    assert result.metrics[3]["seconds"] >= 0.2


def test_a_dropped_download_does_not_hold_up_the_clients_of_the_same_worker(run):
    attack = {"name": "drop", "clients": ["client-0"], "direction": "download", "to_round": 1}
    result = run(workers=1, server={"fetch_timeout": 3}, attacks=[attack])
    assert exclusions(result) == [{"client-0": "declined"}, {}]
    (finding,) = result.audit.findings
    assert (finding.kind, finding.code, finding.node_id) == ("suspicion", "download-failed", "client-0")
    assert all(record["block"] < finding.block for record in fedwitness.ledger(result, round=1))


def test_a_replaced_global_model_is_proved(run):
    result = run(rounds=3, attacks=[{"name": "replace-global", "from_round": 2, "to_round": 2}])
    assert findings(result) == [("proof", "wrong-aggregate", "server", 2)]
    assert acts(result) == [(2, "server", "aggregate")]
    assert result.metrics[1]["accuracy"] < 0.3 < result.metrics[0]["accuracy"]


def test_label_noise_does_harm_that_the_audit_cannot_see(run, clean_run):
    result = run(attacks=[{"name": "label-noise", "clients": ["client-0", "client-2"], "rate": 1, "from_round": 2}])
    assert acts(result) == [(2, "client-0", "data"), (2, "client-2", "data")]
    assert result.metrics[0]["accuracy"] == clean_run.metrics[0]["accuracy"]
    assert result.accuracy < clean_run.accuracy
    for node, is_honest in ("client-0", False), ("client-1", True), ("client-2", False):
        (attacked,), (clean,) = (fedwitness.ledger(folder, 2, node) for folder in (result, clean_run))
        assert (attacked["sha256"] == clean["sha256"]) is is_honest
    assert findings(result) == []


def test_label_noise_makes_exactly_its_share_wrong_and_keeps_it():
    state = {}

    def noisy(round_id):
        context = fedwitness.NodeContext(round_id, "c", (), np.random.default_rng(round_id), state, {}, 10, {})
        return LabelNoise(0.7).attack_data(fedwitness.Samples(np.zeros(1000), np.full(1000, 9)), context).y

    first = noisy(1)
    assert (first != 9).sum() == 700 and set(first) == set(range(10))
    assert (noisy(2) == first).all()


def test_a_download_that_outlasts_its_round_does_not_keep_others_from_the_next(run):
    attack = {"name": "drop", "clients": ["client-1"], "direction": "download", "to_round": 1}
    result = run(workers=1, server={"round_timeout": 3, "fetch_timeout": 60}, attacks=[attack])
    assert exclusions(result) == [{"client-1": "absent"}, {}]
    assert result.summary["warnings"] == []
