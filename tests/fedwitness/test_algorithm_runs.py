"""Algorithms on real nodes and a real ledger, with the audit."""

import re

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import fedwitness
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.in_process import TINY, play
from tests.support.running import ROOT, first_scenario

EXAMPLE = ROOT / "examples/my_algorithm.py"
UNEVEN = {"partition": "dirichlet", "name": f"{ROOT}/examples/my_data.py:blobs"}


@pytest.mark.parametrize(
    ("algorithm", "optimizer", "aggregator", "schedule"),
    [
        ("fedprox", "yogi", "median", "step"),
        ("fednova", "adagrad", "median", "linear"),
        ("scaffold", "adam", "fedavg", "exponential"),
    ],
)
def test_each_learns_and_audits_as_valid(algorithm, optimizer, aggregator, schedule, tmp_path):
    played = play(
        tmp_path,
        algorithm=algorithm,
        data=UNEVEN,
        clients={"count": 5, "per_round": 4, "schedule": schedule},
        server={"optimizer": optimizer, "aggregator": aggregator},
    )
    report = played.audit()
    assert (report.verdict, report.findings) == ("valid", [])
    assert played.rounds[-1].loss < played.rounds[0].loss


def test_a_restart_of_scaffold_with_momentum_gives_the_same_model(tmp_path):
    clients = {"count": 4, "per_round": 3, "availability": 0.8, "schedule": "cosine"}
    scenario = TINY | {"rounds": 5, "algorithm": "scaffold", "clients": clients, "server": {"optimizer": "momentum"}}
    run = fedwitness.run(scenario, tmp_path / "run")
    with fedwitness.debug(run) as debugger:
        debugger.goto(3)
        again = debugger.restart("nobody is removed")
    assert (run.audit.verdict, again.audit.verdict, again.final_model) == ("valid", "valid", run.final_model)


def test_the_example_keeps_state_sends_payloads_both_ways_and_is_audited(tmp_path):
    play(tmp_path, algorithm={"name": f"{EXAMPLE}:SharedBound", "slack": 0.5})
    assert fedwitness.audit(tmp_path).verdict == "incomplete"
    assert fedwitness.audit(tmp_path, rules=[f"{EXAMPLE}:SharedBound"]).verdict == "valid"

    timeline = Timeline.read(RunFolder(tmp_path))

    def length(record):
        return load_file(timeline.file(record.payload.sha256, record.node_id))["length"].item()

    down = [length(one.global_record.record) for one in timeline.rounds]
    up = np.array([[length(record) for record in one.local_records(one.included)] for one in timeline.rounds])
    assert down == [0, *np.median(up[:2], axis=1)]
    # In round 2 each update is clipped, and each client still knows the length of its first.
    np.testing.assert_allclose(up[1], (up[0] + 0.5 * down[1]) / 2, rtol=1e-4)


def test_the_page_shows_the_example_and_a_scenario_that_is_accepted():
    page = (ROOT / "docs/algorithms.md").read_text()
    assert EXAMPLE.read_text() in page
    assert first_scenario(yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])) != first_scenario({})
