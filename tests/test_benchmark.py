"""The benchmark's peers must do the work of a run, and the benchmark must notice if they do not."""

import importlib
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fedwitness
from tests.support.running import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs only on Linux")

# Unequal shares, a choice of clients and two epochs, so that each part of a plan matters.
SCENARIO = {
    "rounds": 3,
    "data": {"partition": "dirichlet"},
    "clients": {"count": 20, "per_round": 3, "epochs": 2},
    "report": False,
}


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts/benchmarks")
        names = "agreement", "bare_loop", "export_plan", "measuring", "peers", "plan", "tables"
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def plan_of(scripts, scenario, folder):
    fedwitness.run(scenario, folder / "run")
    return scripts.export_plan.export(folder / "run", folder / "plan")


@pytest.fixture(scope="module")
def plan(scripts, tmp_path_factory):
    return plan_of(scripts, SCENARIO, tmp_path_factory.mktemp("benchmark"))


def followed(scripts, plan, folder):
    """Run the bare loop in this process."""
    results = scripts.plan.Results(scripts.measuring.emptied(folder / "results"), len(plan.rounds))
    scripts.bare_loop.Loop(plan, results, workers=1).work(0)
    return results


def test_the_bare_loop_reaches_the_runs_models_and_scores(scripts, plan, tmp_path):
    results = scripts.plan.Results(tmp_path, len(plan.rounds))
    scripts.measuring.seconds_of(scripts.peers.Peers(None).command("bare", plan, results))
    assert len({turn.samples for turn in plan.rounds[0]}) > 1
    assert max(scripts.agreement.check(plan, results)) < 1e-3
    np.testing.assert_allclose(results.clients(), plan.expected.clients(), atol=0.01)
    np.testing.assert_allclose(results.server_scores(), plan.expected.server_scores(), atol=0.002)


def test_the_bare_loop_follows_adam_and_the_median(scripts, tmp_path):
    clients = {"count": 20, "per_round": 4, "optimizer": "adam", "learning_rate": 0.001}
    plan = plan_of(scripts, SCENARIO | {"rounds": 2, "clients": clients, "server": {"aggregator": "median"}}, tmp_path)
    assert scripts.agreement.check(plan, followed(scripts, plan, tmp_path))[0] < 1e-5


def reversed_batches(turn, others):
    return turn._replace(batches=[turn.samples - 1 - batch for batch in turn.batches])


def another_client(turn, others):
    return others[0]


def another_share(turn, others):
    return others[0]._replace(client=turn.client)


def other_test_rows(turn, others):
    return turn._replace(test=slice(0, 1))


@pytest.mark.parametrize(
    ("change", "round_id", "complaint"),
    [
        (reversed_batches, 1, "the model of round 1"),
        (reversed_batches, 3, "the model of round 3"),
        (another_client, 2, "the cohorts of round 2"),
        (another_share, 1, "the model of round 1"),
        (other_test_rows, 1, "the clients' scores"),
    ],
)
def test_other_work_by_one_client_is_noticed(scripts, plan, tmp_path, change, round_id, complaint):
    rounds = [list(turns) for turns in plan.rounds]
    cohort = rounds[round_id - 1]
    others = [turn for turns in rounds for turn in turns if turn.client not in {own.client for own in cohort}]
    cohort[0] = change(cohort[0], others)
    with pytest.raises(scripts.measuring.Failed, match=complaint):
        scripts.agreement.check(plan, followed(scripts, replace(plan, rounds=rounds), tmp_path))


def test_a_contender_that_stops_early_is_not_timed(scripts, tmp_path):
    command = ["sh", "-c", f"echo 1 > {tmp_path / 'rounds'}; echo gave up"]
    with pytest.raises(scripts.measuring.Failed, match="ended 1 of its 4 rounds:\ngave up"):
        scripts.measuring.time_rounds(command, tmp_path / "rounds", 4)


def test_a_failed_part_loses_no_other_row(scripts, capsys):
    tables = scripts.tables.Tables()
    tables.add_ratio("first", [0.4, 0.5, 0.9], 0.5)
    with tables.attempt("second"):
        raise scripts.measuring.Failed("no data")
    tables.add_ratio("third", [0.51], 0.5)
    capsys.readouterr()
    tables.print()
    assert tables.has_failed
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| first | 0.50 (0.40 to 0.90) | 0.5 | met |",
        "| third | 0.51 | 0.5 | **missed** |",
        "",
        "FAILED: second. The cause is above.",
    ]


def test_the_rounds_of_a_run_are_counted_from_its_journal(scripts, tmp_path):
    command = scripts.measuring.run_command(SCENARIO, tmp_path / "run")
    with pytest.raises(scripts.measuring.Failed, match="ended 3 of its 4 rounds"):
        scripts.measuring.time_server(command, tmp_path / "run", 4)
