"""Runs under `bucketing`, `arc`, `fldetector` and `validation-filter`: their audit, and what is refused."""

import numpy as np
import pytest

import fedwitness
from fedwitness.experiment.experiment import UnforkedExperiment
from fedwitness.fl_nodes.events import ignore
from tests.support.in_process import TINY, play
from tests.support.running import first_scenario

FLIP = {"name": "sign-flip", "clients": ["client-0"], "factor": 10, "from_round": 2}
ALL_FOUR = {
    "rounds": 3,
    "data": {"samples_per_client": 40},
    "clients": {"count": 12},
    "defenses": ["fldetector", "validation-filter", "arc", "bucketing"],
    "server": {"aggregator": {"name": "krum", "faulty": 0, "keep": 2}},
}


def test_all_four_together_stop_an_attacker_and_are_replayed(tmp_path):
    played = play(tmp_path, attacks=[FLIP], **ALL_FOUR)
    closing = [record for record in fedwitness.ledger(tmp_path) if record.get("role") == "global"][1:]
    assert [record["excluded"]["client-0"] for record in closing[1:]] == ["filtered:fldetector"] * 2
    assert all(len(record["included"]) in (3, 4) for record in closing)  # Two buckets.
    report = played.audit()
    assert report.verdict == "valid" and {finding.node_id for finding in report.findings} == {"client-0"}


@pytest.mark.parametrize("name", ALL_FOUR["defenses"])
def test_a_server_that_cheats_under_each_gets_a_proof(tmp_path, name):
    attack = {"name": "skew-weights", "clients": 2, "from_round": 3}
    report = play(tmp_path, clients={"count": 5}, defenses=[name], attacks=[attack]).audit()
    assert [(f.code, f.node_id, f.round_id) for f in report.findings] == [("wrong-aggregate", "server", 3)]


def test_the_validation_samples_are_in_no_clients_share_and_not_in_the_test_set():
    experiment = UnforkedExperiment(first_scenario({"defenses": ["validation-filter"]}), ignore)
    data, held = experiment.data, {x.tobytes() for x in experiment.rule_samples["validation-filter"].x}
    trained = np.concatenate([share.train for share in experiment.shares.values()])
    assert len(held) == 100 and held.isdisjoint(x.tobytes() for x in (*data.test.x, *data.train.x[trained]))


@pytest.mark.parametrize(
    ("defenses", "aggregator", "more", "message"),
    [
        (["arc"], "krum", {"clients": {"count": 4}}, r"there are 4. Change its settings or clients\.count"),
        (["arc"], "krum", {"clients": {"count": 8, "per_round": 4}}, r"or clients\.per_round"),
        (["bucketing"], "krum", {}, "krum cannot run: it needs at least 5 updates, and there are 4. .* bucketing"),
        ([{"name": "bucketing", "size": 4}], "median", {}, "median cannot run: .* there are 2"),
        (["bucketing", "bucketing", "arc"], "fedavg", {}, "arc cannot run: .* there are 2"),
        (["bucketing"], "foolsgold", {}, "foolsgold needs each client's own update, which bucketing hides"),
        (["bucketing", "fldetector"], "fedavg", {}, "List it before bucketing"),
        (["bucketing"], "median", {"secure_aggregation": {"groups": 4, "min_clients": 2}}, "there are 2"),
        (["fldetector"], "fedavg", {"secure_aggregation": True}, "fldetector needs each client's own update"),
        ([{"name": "fldetector", "start": 4}], "fedavg", {}, "it would first act in round 4"),
    ],
)
def test_what_cannot_work_is_refused_before_training(defenses, aggregator, more, message):
    with pytest.raises(fedwitness.InputError, match=message):
        first_scenario(
            TINY | {"clients": {"count": 8}, "defenses": defenses, "server": {"aggregator": aggregator}} | more
        )
