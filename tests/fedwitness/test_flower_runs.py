"""Flower apps, run by the real command."""

import csv
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedwitness
from fedwitness.chaincode import records
from fedwitness.errors import InputError, RunFailed
from fedwitness.experiment.flower_experiment import _require_publishable
from fedwitness.flower.nodes import AppEvaluator
from fedwitness.flower.project import Project
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.running import first_scenario, write

pytestmark = pytest.mark.skipif(not find_spec("flwr"), reason="the extra `flower` is not installed")

PROJECT = """
    [project]
    name = "small"

    [tool.flwr.app.components]
    serverapp = "small:server"
    clientapp = "small:client"

    [tool.flwr.app.config]
    rounds = 2
    step.size = 1.0

    [tool.flwr.federations]
    default = "local"
    local.options.num-supernodes = 3
"""
# Partition p has p + 1 samples, and moves `w` by p + 1 times the number of messages that it has had.
MESSAGE_APP = """
    import os
    from pathlib import Path

    import numpy as np
    from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedProx

    server, client = ServerApp(), ClientApp()
    assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0"

    def count_call(context):
        calls = context.state.get("seen", {"calls": 0})["calls"] + 1
        context.state["seen"] = ConfigRecord({"calls": calls})
        return calls

    @client.train()
    def train(message, context):
        arrays, config = message.content["arrays"], message.content["config"]
        size = context.node_config["partition-id"] + 1
        assert list(arrays) == ["w", "noise"] and repr(config["step"]) == "1.0" and config["proximal-mu"] == 0.5
        assert (config["data"], config["hubToken"]) == (__file__, "hunter2")
        if config["server-round"] == 3 and size == 3 and Path(__file__).with_name("crash").exists():
            raise OSError("no disk")
        w = arrays["w"].numpy() + config["step"] * size * count_call(context)
        model = ArrayRecord({"w": Array(w), "noise": Array(arrays["noise"].numpy() + np.random.rand(2))})
        return Message(RecordDict({"a": model, "m": MetricRecord({"num-examples": size})}), reply_to=message)

    @client.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"calls": count_call(context), "list": [1.0], "num-examples": 1})
        return Message(RecordDict({"m": metrics}), reply_to=message)

    @server.main()
    def main(grid, context):
        first = ArrayRecord({"w": Array(np.zeros(1)), "noise": Array(np.random.rand(2))})
        texts = {"data": __file__, "hubToken": "hunter2", "tokenizer": "words"}
        FedProx(proximal_mu=0.5).start(
            grid,
            first,
            context.run_config["rounds"],
            train_config=ConfigRecord({"step": context.run_config["step.size"], **texts}),
            evaluate_fn=lambda _, arrays: MetricRecord({"loss": arrays["w"].numpy().item(), "accuracy": 90}),
        )
        Path(__file__).with_name("untrained-model").touch()
"""
LEGACY_APP = """
    import numpy as np
    from flwr.client import ClientApp, NumPyClient
    from flwr.server import ServerApp, ServerAppComponents, ServerConfig
    from flwr.server.strategy import FedMedian

    class Client(NumPyClient):
        def __init__(self, context):
            self.size = context.node_config["partition-id"] + 1

        def get_parameters(self, config):
            return [np.full(1, place) for place in range(12)]

        def fit(self, parameters, config):
            return [values + config["step"] * self.size**2 for values in parameters], self.size, {}

    def components(context):
        strategy = FedMedian(on_fit_config_fn=lambda round_id: {"step": round_id / 2})
        return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=2))

    server, client = ServerApp(server_fn=components), ClientApp(lambda context: Client(context).to_client())
"""
MEAN_STEP = (1 + 4 + 9) / 6


def write_app(folder, code):
    write(folder / "small.py", code)
    return write(folder / "pyproject.toml", PROJECT).parent


def signed(run, kind):
    return [entry.record for entry in Timeline.read(RunFolder(run.folder)).entries if isinstance(entry.record, kind)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flower")
    settings = {"flower.config.rounds": 3, "workers": 2}
    return fedwitness.run(write_app(folder / "app", MESSAGE_APP), folder / "run", settings)


def test_an_app_runs_with_its_own_rounds_config_counts_and_state(run):
    assert fedwitness.load_model(run)["w"] == pytest.approx((1 + 3 + 5) * MEAN_STEP)
    assert (run.audit.verdict, run.summary["warnings"]) == ("valid", [])
    assert not (run.folder.parent / "app" / "untrained-model").exists()


def test_only_the_apps_own_figures_are_signed_and_written(run):
    with (run.folder / "metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert float(last["loss"]) == pytest.approx(9 * MEAN_STEP) and float(last["clients_calls"]) == pytest.approx(6)
    assert (last["accuracy"], last["server_accuracy"], last["reported_test_accuracy"]) == ("", "90.0", "")
    models = signed(run, records.LocalModel)
    assert {(m.node_id, m.num_samples, m.training_loss) for m in models} == {
        (f"client-{n}", n + 1, None) for n in range(3)
    }
    asked = {"step": 1, "proximal-mu": 0.5, "data": "(withheld)", "hubToken": "(withheld)", "tokenizer": "words"}
    assert all(record.hyperparameters == asked for record in [*models, *signed(run, records.GlobalModel)])
    assert run.summary["data_sha256"] is None and "batch_size" not in (run.folder / "scenario.yaml").read_text()


def test_a_figure_may_be_a_tensor_or_an_array_that_holds_one_number():
    on_server = {"loss": torch.tensor(0.5, requires_grad=True), "accuracy": np.array(0.25), "by_class": np.ones(2)}
    app = SimpleNamespace(evaluate=lambda *_: (on_server, {"f1": torch.ones(1), "done": np.True_}))
    measured = AppEvaluator(app, None, "0").measure({}, 1, is_last=True)
    assert (measured.score.loss, measured.score.accuracy, measured.columns) == (0.5, 0.25, {"clients_f1": 1.0})


@pytest.mark.parametrize(
    ("config", "message"),
    [({"lr": 0.1, "clip": float("inf")}, "'clip' is inf"), (dict.fromkeys(map(str, range(33)), 1), "it has 33 values")],
)
def test_a_config_that_the_ledger_cannot_hold_is_refused_with_the_cause(config, message):
    with pytest.raises(InputError, match=f"round 2 does not fit the ledger: {message}"):
        _require_publishable(config, 2)


@pytest.mark.parametrize("own", ["small.py", "small/__init__.py", "src/small/__init__.py"])
def test_the_digest_covers_the_modules_that_an_app_imports_from_its_folder(tmp_path, own):
    write(tmp_path / "pyproject.toml", PROJECT)
    write(tmp_path / own, "import numpy\ndef train():\n    from models import net")
    write(tmp_path / "models" / "net.py", "from .layers import Block")
    layers, unused = write(tmp_path / "models" / "layers.py", ""), write(tmp_path / "plots" / "plot.py", "")
    project = Project.read(str(tmp_path))
    before = project.source_digest()
    unused.write_text("dpi = 300")
    assert project.source_digest() == before
    layers.write_text("width = 2")
    assert project.source_digest() != before


def test_a_resumed_run_on_one_worker_gives_the_same_model_unless_the_app_has_changed(run, tmp_path):
    app = run.folder.parent / "app"
    crash, code = write(app / "crash", ""), (app / "small.py").read_text()
    with pytest.raises(RunFailed, match="in round 3, the ClientApp of client-2: training failed: OSError: no disk"):
        fedwitness.run(run.folder / "scenario.yaml", tmp_path / "run", {"workers": 1, "report": False})
    crash.unlink()
    (app / "small.py").write_text(code + "# Edited.\n")
    with pytest.raises(InputError, match=r"small\.py has changed"):
        fedwitness.resume(tmp_path / "run")
    (app / "small.py").write_text(code)
    assert fedwitness.resume(tmp_path / "run").final_model == run.final_model


def test_a_numpy_client_is_attacked_and_a_cheating_server_gets_a_proof(tmp_path):
    attacks = [{"name": "sign-flip", "clients": ["client-2"]}, {"name": "replace-global", "from_round": 2}]
    run = fedwitness.run(write_app(tmp_path / "app", LEGACY_APP), tmp_path / "run", {"attacks": attacks})
    # The median of 1, 4 and a negative update, at a step of a half.
    after_one = fedwitness.load_model(run, 1)
    assert [after_one[str(place)].item() for place in range(12)] == list(np.arange(12) + 0.5)
    proofs = [(f.code, f.node_id, f.round_id) for f in run.audit.findings if f.kind == "proof"]
    assert proofs == [("wrong-aggregate", "server", 2)]
    assert (run.metrics[-1]["accuracy"], run.metrics[-1]["loss"]) == (None, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attacks": ["label-flip"]}, "label-flip needs the data"),
        ({"attacks": ["membership-inference"]}, "membership-inference needs the data"),
        ({"attacks": ["neurotoxin"]}, "neurotoxin needs the"),
        ({"attacks": ["evasive-poison"]}, "evasive-poison needs the model"),
        ({"server.aggregator": "fltrust"}, "fltrust needs the data"),
        ({"defenses": [{"name": "dp-sgd", "noise_multiplier": 1}]}, "dp-sgd needs the data"),
        ({"clients.learning_rate": 0.1}, "clients.learning_rate: this is the Flower app's own"),
        ({"secure_aggregation": True}, "secure_aggregation: it needs each client's sample count"),
        ({"flower.config.step-size": 2}, "Did you mean 'step.size'"),
    ],
)
def test_what_needs_the_data_or_the_training_loop_is_refused_by_name(run, settings, message):
    with pytest.raises(InputError, match=message):
        first_scenario(run.folder / "scenario.yaml", settings)


def test_commands_that_need_the_data_or_the_model_say_so(run, tmp_path):
    with pytest.raises(InputError, match="Flower app keeps its data"):
        fedwitness.disclose(run, "client-0", tmp_path / "disclosure")
    with pytest.raises(InputError, match="Flower app keeps its model"):
        fedwitness.export(run, tmp_path / "model")
    with pytest.raises(InputError, match=r"start_from: .* Flower app keeps its data"):
        fedwitness.run({"start_from": str(run.folder)}, tmp_path / "next")


def test_another_python_project_is_not_taken_for_an_app(tmp_path, monkeypatch):
    write(tmp_path / "demo" / "pyproject.toml", '[project]\nname = "other"')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="has no serverapp"):
        first_scenario("demo")  # Nor is its folder taken for the bundled scenario.
