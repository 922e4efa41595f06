"""Logs for TensorBoard and MLflow, read back with each tool's own reader."""

import json
import math
import socket
import sys
from contextlib import closing

import numpy as np
import pytest

import fedwitness
from fedwitness.errors import InputError, RunFailed
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics
from fedwitness.scenarios.loading import load_plan
from fedwitness.simulation.runner import run_scenario
from fedwitness.tracking import tracker
from fedwitness.tracking.tracker import Tracker
from tests.support.running import SMALL, first_scenario, read_json, wait_until, write
from tests.support.silos import Consortium

pytest.importorskip("tensorboardX")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME":
        monkeypatch.delenv(name, raising=False)


def in_table(folder, number=float):
    """Each column of metrics.csv, as its rounds and values."""
    columns = {}
    for round_id, row in read_metrics(RunFolder(folder)).items():
        for name in (name for name in row if name != "round" and row[name] is not None):
            columns.setdefault(name, []).append((round_id, number(row[name])))
    assert columns
    return columns


def in_tensorboard(folder):
    """The scalars, with any step that is there twice, and the parameters."""
    sys.modules.setdefault("tensorboard.compat.notf", sys)  # Or its reader imports TensorFlow.
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    log = reader.EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False).Reload()
    scalars = {tag: [(one.step, one.value) for one in log.Scalars(tag)] for tag in log.Tags()["scalars"]}
    start = log.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    return scalars, dict(parse_session_start_info_plugin_data(start).hparams.items())


def in_mlflow(folder):
    """Each run of the local database by name, with the whole history of its metrics."""
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name("fedwitness").experiment_id])

    def history(run, key):
        return sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, key))

    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name: (run, {key: history(run, key) for key in run.data.metrics}) for run in runs}


def stop_after_round_one(event):
    if getattr(event, "kind", "") == "round":
        raise KeyboardInterrupt


def test_a_resumed_run_has_each_step_once_and_the_model_of_an_untracked_one(tmp_path, clean_run):
    folder, plan = tmp_path / "run", load_plan(SMALL | {"tracking": "tensorboard", "report": False})
    with pytest.raises(KeyboardInterrupt):
        run_scenario(plan.runs[0][1], plan.origin, folder, stop_after_round_one)
    wait_until(lambda: list(folder.glob("tensorboard/*")))
    result = fedwitness.resume(folder)
    scalars, parameters = in_tensorboard(folder)
    assert (result.final_model, result.summary["warnings"]) == (clean_run.final_model, [])
    assert scalars == in_table(folder, np.float32) and [step for step, _ in scalars["accuracy"]] == [1, 2]
    assert (parameters["clients.count"].number_value, parameters["data"].string_value) == (3, "mnist-sample")
    assert (folder / "private/start.json").read_text() == (clean_run.folder / "private/start.json").read_text()


def test_a_sweep_logs_its_new_runs_and_those_that_it_had_made_without_tracking(tmp_path):
    pytest.importorskip("mlflow")
    sweep = SMALL | {"rounds": 1, "report": False}
    first = fedwitness.run(sweep | {"sweep": {"seed": [1]}}, tmp_path)
    both = fedwitness.run(sweep | {"sweep": {"seed": [1, 2]}, "tracking": "mlflow"}, tmp_path)
    assert both.rows[0] == first.rows[0]
    logged = in_mlflow(tmp_path)
    assert logged.keys() == {row["run"] for row in both.rows}
    for row in both.rows:
        run, metrics = logged[row["run"]]
        assert (run.info.status, run.data.params["seed"]) == ("FINISHED", str(row["seed"]))
        assert metrics == in_table(tmp_path / row["run"])


def test_mlflow_goes_on_with_its_run_and_takes_any_column(tmp_path):
    pytest.importorskip("mlflow")
    folder = RunFolder(tmp_path / "run")
    write(folder.metrics, "round,loss,recall (a),recall [a]\n1,0.1234567890123,1,\n")
    with Tracker(folder, first_scenario({"tracking": "mlflow", "workers": 1, "extra": {"a?": math.inf}})) as first:
        assert first.finish("failed") == [] and not first.is_complete
    write(folder.metrics, "round,loss,recall (a),recall [a]\n1,0.1234567890123,1,2\n2,nan,3,4\n")
    again = Tracker(folder, first_scenario({"tracking": "mlflow", "workers": 2}))
    assert again.catch_up() == [] and again.is_complete
    run, metrics = in_mlflow(tmp_path)["run"]
    (first_loss, second_loss) = metrics.pop("loss")
    assert first_loss == (1, 0.1234567890123) and math.isnan(second_loss[1]) and run.info.status == "FINISHED"
    assert sorted(metrics.values()) == [[(1, 1), (2, 3)], [(1, 2), (2, 4)]]


def test_a_server_that_never_answers_costs_no_training_and_its_password_is_kept_nowhere(
    run, clean_run, monkeypatch, caplog
):
    pytest.importorskip("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:opensesame@127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        result = run(tracking="mlflow", report=False)
    assert (result.final_model, result.summary["status"]) == (clean_run.final_model, "completed")
    assert "MLflow is incomplete" in result.summary["warnings"][0] and "Cannot log run-0 to MLflow" in caplog.text
    files = [path for path in result.folder.rglob("*") if path.is_file()]
    assert "opensesame" not in caplog.text and not [file for file in files if b"opensesame" in file.read_bytes()]
    with pytest.raises(RunFailed, match="incomplete"):
        fedwitness.resume(result.folder)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert fedwitness.resume(result.folder).summary["warnings"] == []
    assert in_mlflow(result.folder.parent)["run-0"][1] == in_table(result.folder)


def test_a_deployed_server_logs_its_task(tmp_path):
    with closing(Consortium(tmp_path, secure_aggregation=False)) as consortium:
        consortium.gateway.configure()
        server = consortium.serving(rounds=2, clients={"count": 1}, tracking="tensorboard")
        consortium.start_with(consortium.client("north", data={"name": "mnist-sample", "samples_per_client": 20}))
        server.ends()
    assert in_tensorboard(server.state)[0] == in_table(server.state, np.float32)
    assert read_json(server.state / "summary.json")["warnings"] == []
    assert "tensorboard" not in json.dumps(read_json(server.state / "private/task.json"))


@pytest.mark.parametrize(
    ("tracking", "message"),
    [
        ({"name": "mlflow", "uri": "https://me:opensesame@127.0.0.1"}, "MLFLOW_TRACKING_URI"),
        ({"name": "mlflow", "uri": "https://127.0.0.1/?token=opensesame"}, "MLFLOW_TRACKING_URI"),
        ({"name": "mlflow", "uri": "127.0.0.1:5000"}, "write http://HOST:PORT"),
        ("https://me:opensesame@127.0.0.1", "'tensorboard' or 'mlflow'"),
        ({"name": "tensorboard", "experiment": "one"}, "are MLflow's"),
    ],
)
def test_wrong_settings_are_refused_without_repeating_them(tracking, message):
    with pytest.raises(InputError, match=message) as refusal:
        first_scenario({"tracking": tracking})
    assert "opensesame" not in str(refusal.value)


def test_a_missing_extra_stops_the_run_before_it_has_a_folder(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "find_spec", lambda module: None)
    with pytest.raises(InputError, match='the extra "mlflow"'):
        run(tracking="MLflow")
    assert not list(tmp_path.iterdir())
