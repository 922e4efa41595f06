"""Holds each attack on the exchange and the protocol to its outcome in the documented matrix."""

import hashlib
import re

import pytest

import fedwitness
from scripts.matrix import rows, runs
from scripts.matrix.judging import judge
from tests.support.running import ROOT, read_json

OUTCOMES = {
    "stopped": "eavesdrop",
    "refused": "tamper replay impersonate equivocate",
    "proved": "replace-global skew-weights rig-cohort rewrite-history",
    "suspected": "drop eclipse nlafl inflate-samples lie-accuracy withhold free-ride copy-update stale-update censor "
    "stale-gateway ledger-nlafl",
    "unseen": "delay",
}
EXPECTED = {name: outcome for outcome, names in OUTCOMES.items() for name in names.split()}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return runs.run(rows.BASE, tmp_path_factory.mktemp("matrix") / "clean")


@pytest.mark.parametrize("name", rows.ON_THE_EXCHANGE)
def test_outcome(name, clean, tmp_path):
    result = judge(folder := runs.run(rows.attacked(name), tmp_path / "run"), clean)
    assert (result.outcome, result.framed, result.bystanders) == (EXPECTED[name], set(), set())
    assert not (result.outcome == "unseen" and result.truth.harms)
    assert all("never acted" in warning for warning in read_json(folder / "summary.json")["warnings"])
    documented = re.search(rf"^\| `{name}` \| (\w+) \| (.*?) \|", (ROOT / "docs/matrix.md").read_text(), re.MULTILINE)
    assert (documented[1], re.findall(r"`(.*?)`", documented[2])) == (result.outcome, result.codes)


def test_without_tls_models_are_read_whole_and_a_replay_is_the_earlier_file(run):
    attacks = [{"name": name, "clients": ["client-1"]} for name in ("replay", "eavesdrop")]
    attacks.append({"name": "eavesdrop", "clients": ["client-0"], "direction": "both"})
    result = run(network={"tls": False}, attacks=attacks)
    first, _ = fedwitness.ledger(result, node="client-1")
    file = result.folder / "nodes/client-1/models" / first["weights_file"]
    heard = [act["detail"] for act in read_json(result.folder / "truth.json")["attacks"][1]["acts"] if "detail" in act]
    assert heard == [hashlib.sha256(file.read_bytes()).hexdigest()] * 2
    assert fedwitness.ledger(result)[-1]["excluded"] == {"client-1": "wrong-digest"}
    both_ways = {act.get("detail") for act in read_json(result.folder / "truth.json")["attacks"][2]["acts"]} - {None}
    assert both_ways == {r["sha256"] for r in fedwitness.ledger(result)[:-1] if r["node_id"] in ("server", "client-0")}


def test_skewed_weights_under_a_rule_that_has_none_never_act(run):
    result = run(rounds=1, server={"aggregator": "median"}, attacks=[{"name": "skew-weights", "clients": 1}])
    assert "never acted" in result.summary["warnings"][0]


def test_a_history_cut_short_shows_only_against_the_checkpoint(run):
    result = run(rounds=3, attacks=[{"name": "rewrite-history", "cut": True, "from_round": 3}])
    assert (result.audit.verdict, fedwitness.ledger(result)[-1]["round_id"]) == ("valid", 2)
    report = fedwitness.audit(result, result.folder / "checkpoint.json")
    assert [(finding.code, finding.node_id) for finding in report.findings] == [("checkpoint-height", None)]


def test_the_other_forms_of_lying_and_hiding(run):
    attacks = [
        {"name": "inflate-samples", "clients": ["client-0"], "factor": 1e6},
        {"name": "censor", "clients": ["client-1"], "reason": "unreachable"},
        {"name": "stale-gateway", "clients": ["client-2"], "hides": "answers"},
    ]
    result = run(rounds=1, clients={"count": 4}, server={"round_timeout": 5, "min_clients": 2}, attacks=attacks)
    assert list(fedwitness.ledger(result)[-1]["excluded"].values()) == [
        "declined",
        "unreachable",
        "absent",
        "too-few-clients",
    ]
    assert [(f.kind, f.code, f.node_id) for f in result.audit.findings] == [
        ("suspicion", "transfer-failed", "client-1"),
        ("suspicion", "absent-with-record", "client-2"),
        ("suspicion", "server-censored", "server"),
    ]
