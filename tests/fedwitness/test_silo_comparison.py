"""What a silo learns for itself: its held-out rows, and how the final model compares with training alone."""

import json
import stat

import numpy as np
import pytest

from fedwitness.chaincode import records
from fedwitness.deployment.config import ClientConfig
from fedwitness.deployment.held_out_file import write_held_out
from fedwitness.deployment.own_data import Reading
from fedwitness.deployment.survey_server import check_without_data
from fedwitness.deployment.unseen_rows import unseen_rows
from fedwitness.errors import BadSetting
from fedwitness.experiment.data import load_data
from fedwitness.experiment.experiment import UnforkedExperiment
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.learning.training_alone import compare, train_alone
from tests.support.running import first_scenario, write
from tests.support.scored_silos import write_tables
from tests.support.silos import Consortium

TABLE = {"name": "csv", "label": "sick", "ignore": ["dose"]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """An engine, 400 held-out rows, a model that has learned, and one that has learned the opposite."""
    path = write_tables(tmp_path_factory.mktemp("tables"), [800])[0]
    experiment = UnforkedExperiment(first_scenario({"data": TABLE | {"path": path, "test_fraction": 0.5}}), ignore)
    learner, (x, y), rounds = experiment.learner, experiment.data.train, [Hyperparameters(1, 16, 0.1)] * 3
    start = learner.first_model(learner.spec)
    good, again, bad = (train_alone(learner.engine, start, Samples(x, to), rounds, 0, "a") for to in (y, y, 1 - y))
    assert all(np.array_equal(good[name], again[name]) for name in good)
    return learner.engine, experiment.data.test, good, bad, start


def test_the_margin_is_that_of_a_paired_difference(models):
    engine, held_out, good, bad, start = models
    clear = compare(engine, good, bad, held_out, "accuracy")
    assert clear.difference == clear.global_model["accuracy"] - clear.alone["accuracy"] > clear.margin
    right = []
    for weights in good, start:
        engine.set_parameters(weights)
        right.append([engine.evaluate(held_out[n : n + 1]).accuracy for n in range(len(held_out))])
    exact = 2 * np.subtract(*right).std(ddof=1) / np.sqrt(len(held_out))
    assert 0.6 * exact < compare(engine, good, start, held_out, "accuracy").margin < 1.8 * exact


def test_few_rows_give_no_margin_and_one_class_no_auc(models):
    engine, held_out, good, bad, _ = models
    assert compare(engine, good, bad, held_out[:19], "accuracy").margin is None
    one_class = compare(engine, good, bad, held_out[held_out.y == 1], "auc")
    assert (one_class.metric, one_class.alone["auc"]) == ("loss", None) and one_class.difference < -one_class.margin


def test_a_row_that_was_trained_on_is_not_scored_once_the_table_has_grown(tmp_path):
    """The column `a` tells the rows apart, and the second table has the first one's rows and 100 more."""
    lines = (tmp_path / write_tables(tmp_path, [300])[0]).read_text().splitlines(keepends=True)
    scenarios = [
        first_scenario({"data": TABLE | {"path": str(write(tmp_path / f"{n}.csv", "".join(lines[: n + 1])))}})
        for n in (200, 300)
    ]
    first = UnforkedExperiment(scenarios[0], ignore).task("P", "02" + "1" * 64, [])
    small, grown = (Reading(model=first.model, share=None).samples(s, load_data(s.data, ignore))[1] for s in scenarios)
    parent = records.Parent(task_id="P", round_id=2, sha256="0" * 64, reason="")
    later, log = first.model_copy(update={"task_id": "P.2", "parent": parent}), []
    assert len(unseen_rows(small, first, tmp_path, log.append)) == 40 and not log
    was_trained = np.isclose(grown[1].x[:, None], small[0].x, atol=1e-5).all(axis=2).any(axis=1)
    for _ in "start", "restart":
        assert np.array_equal(unseen_rows(grown, later, tmp_path, log.append).x, grown[1].x[~was_trained])
    assert was_trained.sum() > 10 and f"holds out {was_trained.sum()} rows" in log[0]
    assert len(unseen_rows(grown, first.model_copy(update={"task_id": "P.3"}), tmp_path, log.append)) == 60
    alike = Samples(np.ones((8, 2)), np.ones(8))
    for train, count in (alike[:5], 3), (alike[:5], 3), (alike[:4], 2):
        assert len(unseen_rows((train, alike[:3]), first, tmp_path, log.append)) == count


def write_rows(folder, file, **keys):
    given = {"name": "north", "address": "127.0.0.1:1", "gateway": "127.0.0.1:2", "held_out_file": file}
    given["data"] = TABLE | {"path": "silo-0.csv"}
    config = ClientConfig.read(write(folder / "north.yaml", json.dumps(given | keys)))
    config.make_home()
    write_held_out(config, config.scenario(), load_data(config.scenario().data, ignore), print)
    return (folder / file).read_text().splitlines()


def test_the_held_out_file_replaces_nothing_but_itself(tmp_path):
    source = (tmp_path / write_tables(tmp_path, [60])[0]).read_text()
    header, *rows = write_rows(tmp_path, "held-out.csv")
    assert header == "a,b,c,dose,sick" and len(rows) == 12 and set(rows) < set(source.splitlines())
    assert stat.S_IMODE((tmp_path / "held-out.csv").stat().st_mode) == 0o600
    assert 1 < len(share := write_rows(tmp_path, "held-out.csv", share={"number": 1, "of": 2})) < 13
    assert set(share[1:]) < set(rows)
    for file, problem in (
        ("silo-0.csv", "exists already"),
        ("north.yaml", "exists already"),
        ("no/a.csv", "cannot write"),
    ):
        with pytest.raises(BadSetting, match=problem):
            write_rows(tmp_path, file)
    assert (tmp_path / "silo-0.csv").read_text() == source


def test_separate_silos_score_stop_and_compare(tmp_path):
    paths, consortium = write_tables(tmp_path / "tables"), Consortium(tmp_path, data=TABLE)
    try:
        consortium.gateway.configure()
        consortium.serving(rounds=20, stop_at_accuracy=0.725, clients={"count": 3})
        north = consortium.client("north", data=TABLE | {"path": paths[0], "test_samples": 0})
        south = consortium.client("south", data=TABLE | {"path": paths[1]}, compare_alone=False)
        west = consortium.client("west", data=TABLE | {"path": paths[2], "test_fraction": 0.4}, held_out_file="h.csv")
        consortium.start_with(north, south, west)
        for silo in north, south, west, consortium.server:
            silo.ends()
        assert consortium.audit().verdict == "valid"
    finally:
        consortium.close()
    summary = json.loads((consortium.server.state / "summary.json").read_text())
    *before, last = (float(row["accuracy"]) for row in consortium.rounds())
    assert (summary["stop_reason"], summary["scored_by"], summary["scored_rows"]) == ("accuracy", "silos", 18 + 60)
    assert max(before, default=0) < 0.725 <= last == summary["accuracy"]
    assert f"accuracy {last:.4f} on 78 held-out rows of 2 silos" in consortium.server.log
    assert "holds out no rows" in north.log and "Warning" not in north.log
    assert [path.name for path in tmp_path.rglob("*.comparison.json")] == ["west.comparison.json"]
    found = json.loads((west.state / "west.comparison.json").read_text())
    assert (found["format"], found["final_model"], found["rounds"]) == (1, summary["final_model"], summary["rounds"])
    assert (found["training_rows"], found["held_out_rows"]) == (90, 60)
    assert f"accuracy is {found['global_model']['accuracy']:.4f} for the global model" in west.log
    assert len((west.folder / "h.csv").read_text().splitlines()) == 61


def test_a_stop_rule_that_no_silo_could_score_is_refused():
    noise = {"name": "client-dp", "max_norm": 1, "noise_multiplier": 1}
    with pytest.raises(BadSetting, match=r"stop_at_accuracy.*give no score"):
        check_without_data(first_scenario({"data": TABLE, "defenses": [noise], "stop_at_accuracy": 0.9}))
