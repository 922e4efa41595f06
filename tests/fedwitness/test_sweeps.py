import csv
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import fedwitness
from fedwitness.scenarios.loading import load_plan
from fedwitness.sweeps.jobs import Job
from fedwitness.sweeps.labels import labels_of
from fedwitness.sweeps.naming import JobNamer
from fedwitness.sweeps.results import read_row, write_page, write_results
from fedwitness.sweeps.tables import summarise
from tests.support.long_run import is_alive
from tests.support.running import COMMAND, ROOT, SMALL, cli, first_scenario, read_json, wait_until, write

MOODY = """
    import pathlib, fedwitness

    class Moody(fedwitness.Attack):
        def attack_data(self, samples, context):
            if context.extra["note"] == "=1+1" and not pathlib.Path(context.extra["mended"]).exists():
                raise ValueError("not today")
            return samples
"""


def results(folder):
    with (folder / "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_failed_run_stops_no_other_and_only_it_is_run_again(tmp_path, clean_run):
    write(tmp_path / "moody.py", MOODY)
    sweep = {"extra.note": ["fine", "=1+1"], "seed": [0, 1]}
    scenario = SMALL | {"attacks": ["moody.py:Moody"], "extra": {"mended": str(tmp_path / "mended")}, "sweep": sweep}
    file, out = write(tmp_path / "s.yaml", json.dumps(scenario)), tmp_path / "out"
    assert json.loads(cli("run", file, "--dry-run", "--json").stdout)["runs"] == 4

    assert "2 of 4 runs failed" in cli("run", file, "--out", out, code=1).stderr
    rows = results(out)
    assert [(row["extra.note"], row["seed"], row["status"]) for row in rows] == [
        ("fine", "0", "completed"),
        ("fine", "1", "completed"),
        ("'=1+1", "0", "failed"),
        ("'=1+1", "1", "failed"),
    ]
    assert (
        rows[0]["final_model"] == clean_run.final_model and "not today" in rows[2]["error"] and not rows[2]["accuracy"]
    )
    assert "| =1+1 | failed |" in (out / "table.md").read_text()

    (tmp_path / "mended").touch()
    assert "2 are complete already" in cli("resume", out).stderr
    again = results(out)
    assert again[:2] == rows[:2] and [row["final_model"] for row in again[2:]] == [
        row["final_model"] for row in rows[:2]
    ]
    assert [read_json(out / row["run"] / "summary.json")["resumed_in"] for row in again[2:]] == [[1], [1]]
    a, b = (float(row["accuracy"]) for row in rows[:2])
    assert f"fine & {(a + b) / 2:.3f} $\\pm$ {abs(a - b) / 2**0.5:.3f}" in (out / "table.tex").read_text()


def test_a_changed_plug_in_is_never_answered_with_old_results(tmp_path):
    code = (ROOT / "examples" / "my_attack.py").read_text()
    scenario = SMALL | {"rounds": 1, "attacks": [f"{tmp_path / 'a.py'}:Reverse"], "sweep": {"seed": [0]}}

    def final_model(source):
        write(tmp_path / "a.py", source)
        return fedwitness.run(scenario, tmp_path / "out").rows[0]["final_model"]

    assert final_model(code) != final_model(code.replace("-self.factor", "self.factor"))
    with pytest.raises(fedwitness.InputError, match="never overwrites"):
        fedwitness.run(SMALL | {"sweep": {"rounds": [1]}}, tmp_path / "out")


@pytest.mark.cold
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_sweep_ends_its_runs(tmp_path, number):
    command = [*COMMAND, "run", "demo", "--set=rounds=999", "--set=sweep.seed=[0,1,2]", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as sweep:
        try:
            wait_until(lambda: list(tmp_path.glob("*/nodes")))
            everyone = psutil.Process(sweep.pid).children(recursive=True)
            assert "another sweep is running" in cli("resume", tmp_path, code=2).stderr
            os.killpg(sweep.pid, number)
            assert "Traceback" not in sweep.communicate(timeout=60)[1]
        finally:
            sweep.kill()
    wait_until(lambda: not any(map(is_alive, everyone)))
    if number == signal.SIGINT:
        assert sweep.returncode == 130 and {row["status"] for row in results(tmp_path)} <= {"interrupted", "not run"}


def test_the_product_its_paths_and_a_pinned_key():
    plan = load_plan(ROOT / "examples" / "sweep.yaml", {"seed": 7})
    assert [(s.server.aggregator.name, len(s.attacks), s.seed, s.workers) for _, s in plan.runs] == [
        (name, attacks, 7, 1) for name in ("fedavg", "median", "krum") for attacks in (0, 1)
    ]
    assert plan.runs[1][1].attacks[0].name == f"{ROOT / 'examples' / 'my_attack.py'}:Reverse"


def test_labels_are_short_until_they_would_be_alike():
    assert labels_of([[], [{"name": "/a/b.py:Mine", "rate": 1}, "scale"]]) == ["none", "Mine+scale"]
    assert labels_of([{"name": "krum", "keep": 1}, {"name": "krum", "keep": 2}]) == ["krum(keep=1)", "krum(keep=2)"]


def test_a_table_says_when_seeds_are_missing_and_keeps_text_as_text():
    axes = {"a": ["x|<b>"], "b": ["50%_\\input"], "seed": [0, 1, 2]}
    rows = [
        {"a": axes["a"][0], "b": axes["b"][0], "status": s, "accuracy": v}
        for s, v in (("completed", 0.5), ("completed", 0.7), ("failed", None))
    ]
    (table,) = summarise(axes, rows, ["accuracy"])
    assert "| x\\|\\<b\\> | 0.600 ± 0.141 (2 of 3) |" in table.markdown()
    assert r"50\%\_\textbackslash{}input" in table.latex()


def test_filters_get_a_table_of_their_own():
    rates = {"krum_true_positive_rate": 1.0, "krum_false_positive_rate": 0.25}
    rows = [{"a": a, "b": 1, "status": "completed", "accuracy": 0.5} | more for a, more in (("x", {}), ("y", rates))]
    _, filters = summarise({"a": ["x", "y"], "b": [1]}, rows, ["accuracy", *rates])
    assert "all rounds" in filters.title and filters.rows == [["y", "1", "krum", "1.000", "0.250"]]


@pytest.mark.parametrize("change", [{"server.aggregator.name": "krum"}, {"server.aggregator.faulty": 0}])
def test_an_override_cannot_make_a_label_wrong(change):
    sweep = {"server.aggregator": [{"name": "krum", "faulty": 2}, "bulyan"]}
    with pytest.raises(fedwitness.InputError, match="labels would be wrong"):
        load_plan({"clients": {"count": 9}, "sweep": sweep}, change)


CLUSTER = """
    import fcntl, json, socket, struct, subprocess, sys
    from ray.cluster_utils import Cluster

    with socket.socket() as sock:
        fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: bring loopback up.
    how, second_node, *command = sys.argv[1:]
    small = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
    door = {"ray_client_server_port": 10001} if how == "client" else {}
    cluster = Cluster(initialize_head=True, head_node_args=small | door | {"include_dashboard": False})
    cluster.add_node(**small | json.loads(second_node))
    code = subprocess.call([*command, "--ray", "ray://127.0.0.1:10001" if door else cluster.address])
    cluster.shutdown()
    sys.exit(code)
"""
SCALED = """
    import dataclasses, pathlib, fedwitness

    @dataclasses.dataclass
    class Scaled(fedwitness.Attack):
        factor: pathlib.Path

        def attack_after_training(self, update, context):
            from app.scaling import scaled
            return scaled(update, float(self.factor.read_text()))
"""


def on_cluster(folder, scenario, how, **second_node):
    """The cluster has a network and processes of its own, so nothing of it can reach out or stay behind."""
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not importlib.util.find_spec("ray") or not shutil.which("unshare") or subprocess.call([*apart, "true"]):
        pytest.skip("this needs the extra ray, and the right to make a network namespace")
    file, cluster = write(folder / "s.yaml", json.dumps(scenario)), write(folder / "cluster.py", CLUSTER)
    command = [*apart, sys.executable, cluster, how, json.dumps(second_node), *COMMAND, "run", file, "--out", "out"]
    quiet = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # gRPC's fork handlers can end the process that Ray's proxy forks for a client, which is also slow to start.
    quiet |= {"GRPC_ENABLE_FORK_SUPPORT": "0", "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "120"}
    return subprocess.run(command, cwd=folder, env=quiet, capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize("how", ["driver", "client"])
def test_a_sweep_spreads_over_a_ray_cluster_of_two_nodes(tmp_path, how):
    write(tmp_path / "app/__init__.py", "")
    write(tmp_path / "app/attack.py", SCALED)
    write(tmp_path / "app/scaling.py", "def scaled(update, by): return {k: by * v for k, v in update.items()}")
    write(tmp_path / "factor.txt", "-2")
    attack = {"name": "app/attack.py:Scaled", "clients": 1, "factor": "factor.txt"}
    done = on_cluster(tmp_path, SMALL | {"rounds": 1, "attacks": [attack], "sweep": {"seed": [0, 1]}}, how)
    assert done.returncode == 0, done.stderr
    folders = [tmp_path / "out" / row["run"] for row in results(tmp_path / "out")]
    assert len({read_json(folder / "ray.json")["node"] for folder in folders}) == 2
    assert [fedwitness.audit(folder, folder / "checkpoint.json").verdict for folder in folders] == ["valid"] * 2
    here = fedwitness.run(folders[1] / "scenario.yaml", tmp_path / "here")
    assert here.final_model == results(tmp_path / "out")[1]["final_model"]


def test_a_run_on_cuda_gets_a_gpu_from_ray(tmp_path):
    """The GPU is only a name to Ray, so the model's file says what it was given, and fails."""
    code = """
        import os

        if __file__ != {here!r}:
            raise RuntimeError("given GPU " + os.environ.get("CUDA_VISIBLE_DEVICES", ""))

        def build(): ...
    """
    write(tmp_path / "net.py", code.format(here=str(tmp_path / "net.py")))
    scenario = SMALL | {"model": "net.py:build", "device": "cuda", "sweep": {"seed": [0, 1]}}
    done = on_cluster(tmp_path, scenario, "driver", num_gpus=1)
    assert [row["error"][-11:] for row in results(tmp_path / "out")] == ["given GPU 0"] * 2, done.stderr


def test_a_run_that_fits_no_node_is_refused():
    pytest.importorskip("ray")
    from fedwitness.sweeps.on_ray import _require_room

    job = Job("run", {"device": "cuda", "workers": 4}, {}, [])
    for nodes, problem in ([{"CPU": 8}], "no node .* has a GPU"), ([{"CPU": 8}, {"CPU": 2, "GPU": 1}], "GPU has 2"):
        with pytest.raises(fedwitness.InputError, match=problem):
            _require_room(job, nodes)


# The folder's name and scenario.yaml, as release 0.1.0 wrote them.
RELEASED_RUN = "fedavg_96c14d697e"
RELEASED_SCENARIO = """
    {"seed": 0, "rounds": 1, "stop_at_accuracy": null, "data": {"name": "mnist-sample", "path": null,
    "partition": "iid", "samples_per_client": 50, "standardise": true, "downloader": null, "shaper": null},
    "model": "mlp", "clients": {"count": 2, "per_round": 2, "epochs": 1, "batch_size": 32, "learning_rate": 0.05,
    "optimizer": "sgd", "momentum": 0.0, "decline": []}, "server": {"aggregator": "fedavg", "selector": "uniform",
    "weighting": "auto", "learning_rate": 1.0, "min_clients": 1, "min_samples": 1, "round_timeout": 600.0,
    "fetch_timeout": 10.0, "evaluate_every": 1}, "defenses": [], "attacks": [], "metrics": [], "ledger": "embedded",
    "anchor": null, "network": {"tls": true, "interceptor": "relay", "pcap": false, "links": []}, "workers": 1,
    "device": "cpu", "keep_models": "all", "report": false, "extra": {}}
"""


def test_a_sweep_of_the_first_release_repeats_no_finished_run(tmp_path):
    write(tmp_path / RELEASED_RUN / "scenario.yaml", RELEASED_SCENARIO)
    summary = {"status": "completed", "accuracy": 0.25, "privacy": None, "metrics": {"auc": 0.5}}  # The user's own.
    write(tmp_path / RELEASED_RUN / "summary.json", json.dumps(summary))
    write(tmp_path / "sweep.yaml", "{format: 1, axes: {server.aggregator: [fedavg]}, runs: {}}")
    scenario = {"rounds": 1, "report": False, "data": {"samples_per_client": 50}}
    result = fedwitness.run(scenario | {"sweep": {"server.aggregator": ["fedavg"]}}, tmp_path)
    assert result.tables[0].rows == fedwitness.resume(tmp_path).tables[0].rows == [["fedavg", "0.250", "0.500"]]
    other = first_scenario(scenario, {"clients.weight_decay": 0.1})
    assert JobNamer(tmp_path).job({"server.aggregator": "fedavg"}, other).name != RELEASED_RUN


def test_another_model_to_start_from_repeats_a_run(tmp_path):
    start = write(tmp_path / "first.safetensors", "one")
    scenario = first_scenario(write(tmp_path / "s.yaml", "start_from: first.safetensors"))
    name = JobNamer(tmp_path).job({}, scenario).name
    assert JobNamer(tmp_path).job({}, scenario).name == name
    write(start, "another")
    assert JobNamer(tmp_path).job({}, scenario).name != name


def test_each_swept_optimiser_has_its_own_learning_rate(tmp_path):
    code = """
        from fedwitness.fl_nodes.algorithms.optimizers import Sgd

        class Slow(Sgd):
            default_learning_rate = 0.01
    """
    write(tmp_path / "own.py", code)
    plan = load_plan(write(tmp_path / "s.yaml", "sweep: {server.optimizer: [sgd, own.py:Slow]}"))
    assert [scenario.server.learning_rate for _, scenario in plan.runs] == [1.0, 0.01]


def test_each_objectives_metric_has_a_column_of_its_own(tmp_path):
    ends = {
        "<b>": {"metric": "accuracy", "score": 0.5, "higher_is_better": True, "metrics": {"auc": 0.75}},
        "numbers": {"accuracy": None, "metric": "rmse", "score": 0.00123, "higher_is_better": False},
    }
    for run, summary in ends.items():
        write(tmp_path / run / "summary.json", json.dumps({"status": "completed", "privacy": None} | summary))
    rows = [read_row(tmp_path, run, {"objective": run}, None) for run in (*ends, "lost")]
    result = write_results(tmp_path, {"objective": [*ends, "lost"]}, rows)
    assert result.tables[0].header == ["objective", "accuracy", "rmse (lower is better)"]
    assert result.tables[0].rows[:2] == [["<b>", "0.500", "-"], ["numbers", "-", "0.00123"]]
    assert [row["auc"] for row in results(tmp_path)] == ["0.75", "", ""]
    shown = result._repr_html_()
    assert "&lt;b&gt;" in shown and "<b>" not in shown and "1 of 3 runs did not complete" in shown


def stored_rows(folder, key, ends):
    """The rows of made-up runs. Each end is a swept value, the rounds run, and more of the summary."""
    for n, (_, rounds, more) in enumerate(ends):
        summary = {"status": "completed", "privacy": None, "metric": "f1", "score": 0.5, "higher_is_better": True}
        write(folder / str(n) / "summary.json", json.dumps(summary | {"rounds": rounds} | more))
        write(folder / str(n) / "metrics.csv", "round,f1\n" + "".join(f"{r + 1},0.{r}\n" for r in range(rounds)))
    return [read_row(folder, str(n), {key: value}, None) for n, (value, *_) in enumerate(ends)]


def test_runs_that_stop_early_show_their_rounds(tmp_path):
    met, unmet = {"stop_reason": "score"}, {"stop_reason": "rounds"}
    rows = stored_rows(tmp_path, "rounds", [(6, 2, met), (6, 4, met), (6, 6, unmet)])
    (table,) = write_results(tmp_path, {"rounds": [6]}, rows).tables
    assert (table.header[-1], table.rows[0][-1]) == ("rounds run", "4.0 ± 2.0, 1 ran to the limit")
    assert "each run's own last round" in table.title
    page = write_page(tmp_path, {"rounds": [6]}, rows, export=tmp_path / "plots").read_text()
    assert "A stop rule ended runs" in page
    assert "6 (n=3), stopped in rounds 2 to 6" in (tmp_path / "plots/curves-1.svg").read_text()
    assert "rounds run" not in write_results(tmp_path, {"rounds": [6]}, rows[2:]).tables[0].header


def test_tables_name_the_positive_class(tmp_path):
    rows = stored_rows(tmp_path, "data", [("a", 1, {"positive_class": "ill"}), ("b", 1, {"positive_class": "well"})])
    assert write_results(tmp_path, {"data": ["a"]}, rows[:1]).tables[0].title.endswith("Positive class: ill")
    (table,) = write_results(tmp_path, {"data": ["a", "b"]}, rows).tables
    assert (table.header[-1], [row[-1] for row in table.rows]) == ("positive class", ["ill", "well"])
