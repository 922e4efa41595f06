"""What summary.json and metrics.csv say of privacy and costs, under `run` and under `serve`."""

import math
from contextlib import closing

import pytest
from dp_accounting import get_epsilon_gaussian

import fedwitness
from tests.support.running import read_json, wait_until, write
from tests.support.silos import Consortium

SHARE = {"name": "mnist-sample", "samples_per_client": 64}
ONLY_CLIENTS_KNOW = ("bytes_download", "seconds_download", "seconds_training")
REJECT_ALL = """
    import fedwitness

    class Nobody(fedwitness.Defense):
        filters = True

        def before(self, updates, weights, context):
            context.reject(list(range(len(updates))))
            return updates
"""


def spent(summary):
    privacy = summary["privacy"]
    assert privacy["epsilon"] == pytest.approx(get_epsilon_gaussian(1 / math.sqrt(privacy["releases"]), 1e-5))
    return privacy["releases"]


@pytest.fixture
def silos(tmp_path):
    with closing(Consortium(tmp_path, secure_aggregation=False)) as consortium:
        consortium.gateway.configure()
        yield consortium


def test_a_deployed_server_counts_models_that_it_left_out_and_leaves_empty_what_it_cannot_know(silos):
    code = write(silos.folder / "nobody.py", REJECT_ALL)
    server = silos.serving(rounds=3, clients={"count": 1}, defenses=["client-dp", f"{code}:Nobody"])
    silos.start_with(silos.client("one", data=SHARE, defenses=["client-dp"]))
    server.ends()
    summary, rows = read_json(server.state / "summary.json"), silos.rounds()
    assert [row["excluded"] for row in rows] == ["1"] * 3 and spent(summary) == 3

    unknown = [*ONLY_CLIENTS_KNOW, "Nobody_true_positive_rate", "Nobody_false_positive_rate"]
    assert {(summary["costs"] | summary["metrics"])[name] for name in unknown} == {None}
    assert {row[name] for row in rows for name in unknown} == {""}
    assert (summary["verdict"], summary["anchor"]) == (None, None)
    fetched = fedwitness.ledger(silos.run_folder(), node="one")
    assert summary["costs"]["bytes_upload"] == sum(record["size"] for record in fetched)


def test_a_deployed_server_that_was_killed_counts_each_round_once(silos):
    server = silos.serving(rounds=30, clients={"count": 1}, defenses=["server-dp"])
    silos.start_with(silos.client("one", data=SHARE))
    wait_until(silos.rounds, 180)
    server.kill()
    server.start().ends()
    assert spent(read_json(server.state / "summary.json")) == 30


def test_a_deployed_server_says_what_its_reader_did(silos):
    rows = (f"{'?' if n == 7 else n % 9},{'ab'[n % 2]}" for n in range(40))
    data = {"name": "csv", "path": str(write(silos.folder / "table.csv", "\n".join(["size,label", *rows])))}
    server = silos.serving(rounds=1, clients={"count": 1}, data=data)
    silos.start_with(silos.client("one", data=data))
    server.ends()
    notes = read_json(server.state / "summary.json")["data_notes"]
    assert "size" in " ".join(notes) and [server.log.count(note) for note in notes] == [1] * len(notes)


def test_a_record_in_another_clients_name_spends_nobodys_privacy(run):
    attack = {"name": "impersonate", "clients": ["client-1"]}
    declining = {"count": 3, "decline": [{"clients": ["client-0", "client-2"], "rounds": [2]}]}
    assert spent(run(clients=declining, defenses=["client-dp"], attacks=[attack], report=False).summary) == 1


def test_an_operator_that_cuts_the_ledger_afterwards_gives_no_privacy_back(run):
    attack = {"name": "rewrite-history", "cut": True, "from_round": 2}
    assert spent(run(defenses=["client-dp"], attacks=[attack], report=False).summary) == 2
