"""What is taken over from a ServerApp, against Flower's own arithmetic, and what is refused."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness.errors import BadSetting
from fedwitness.fl_nodes.defenses.base import RuleContext
from fedwitness.scenarios.rule_checks import build_rules
from tests.support.running import first_scenario

import_module("fedwitness.flower.runtime")  # It turns telemetry off.
pytest.importorskip("flwr", reason="the extra `flower` is not installed")

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict  # noqa: E402
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays  # noqa: E402
from flwr.server import LegacyContext, ServerAppComponents, SimpleClientManager  # noqa: E402
from flwr.server import strategy as legacy  # noqa: E402
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow  # noqa: E402
from flwr.serverapp import ServerApp  # noqa: E402
from flwr.serverapp import strategy as current  # noqa: E402

from fedwitness.flower.runtime.app import _blaming  # noqa: E402
from fedwitness.flower.runtime.capture import capture  # noqa: E402
from fedwitness.flower.runtime.strategies import rule_settings  # noqa: E402

COUNTS, FIRST = np.arange(1, 8), np.linspace(-1, 1, 5)
ADAPTIVE = {"eta": 0.3, "tau": 0.01}
STRATEGIES = [
    ("FedAvg", {}),
    ("FedProx", {"proximal_mu": 0.1}),
    ("FedAvgM", {"server_momentum": 0.7, "server_learning_rate": 0.5}),
    ("FedAvgM", {"server_learning_rate": 0.5}),
    ("FedAdam", {"beta_1": 0.8, "beta_2": 0.9, **ADAPTIVE}),
    ("FedYogi", {"beta_1": 0.8, "beta_2": 0.9, **ADAPTIVE}),
    ("FedAdagrad", ADAPTIVE),
    ("FedMedian", {}),
    ("FedTrimmedAvg", {"beta": 0.3}),
    ("FedTrimmedAvg", {"beta": 0.1}),
    ("Krum", {"num_malicious_nodes": 2}),
]


def flowers_round(strategy, round_id, model, trained):
    if isinstance(strategy, legacy.Strategy):
        results = [
            (None, SimpleNamespace(parameters=ndarrays_to_parameters([one]), num_examples=int(count)))
            for one, count in zip(trained, COUNTS, strict=True)
        ]
        return parameters_to_ndarrays(strategy.aggregate_fit(round_id, results, [])[0])[0]
    strategy.fraction_train = 0.0  # It then only notes the model.
    strategy.configure_train(round_id, ArrayRecord([model]), ConfigRecord(), None)
    contents = (
        RecordDict({"arrays": ArrayRecord([one]), "metrics": MetricRecord({"num-examples": int(count)})})
        for one, count in zip(trained, COUNTS, strict=True)
    )
    replies = [SimpleNamespace(content=content, has_error=bool) for content in contents]
    return strategy.aggregate_train(round_id, replies)[0].to_numpy_ndarrays()[0]


@pytest.mark.parametrize("api", [current, legacy], ids=["message", "legacy"])
@pytest.mark.parametrize(("name", "options"), STRATEGIES)
def test_a_strategys_settings_compute_what_flower_does(api, name, options):
    if api is legacy:
        options = {key.replace("nodes", "clients"): value for key, value in options.items()}
        options["initial_parameters"] = ndarrays_to_parameters([FIRST])
    strategy, rng, state = getattr(api, name)(**options), np.random.default_rng(0), {}
    scenario = first_scenario({"clients": {"count": len(COUNTS)}}, rule_settings(strategy, len(COUNTS)))
    rules, ours, theirs = build_rules(scenario), FIRST, FIRST
    for round_id in 1, 2, 3:
        updates = rng.normal(size=(len(COUNTS), len(FIRST))) / round_id**2
        update = rules.aggregator(updates, COUNTS, RuleContext(round_id, list("abcdefg"), ours, {}, rng))
        ours = ours + scenario.server.learning_rate * rules.optimizer(update, state)
        theirs = flowers_round(strategy, round_id, theirs, theirs + updates)
        assert ours == pytest.approx(theirs, abs=1e-12)


class Logging(current.FedAvg):
    def __init__(self):
        super().__init__(fraction_train=0.5)

    def summary(self):
        print("a strategy")


class Decaying(Logging):
    def configure_train(self, *args):
        return []


class OwnRounds(current.FedAvg):
    def start(self, grid):
        grid.send_and_receive([])


class OwnManager(SimpleClientManager):
    pass


def captured(main=None, **components):
    app = ServerApp(server_fn=lambda context: ServerAppComponents(**components)) if components else ServerApp()
    if main:
        app.main()(main)
    server = capture(app, Context(1, 1, {}, RecordDict(), {}), list(range(8)))
    return server, rule_settings(server.strategy, 8)


def starting(strategy):
    return lambda grid, context: strategy.start(grid, ArrayRecord([FIRST]))


def in_a_loop(grid, context):
    for _ in range(3):
        current.FedAvg().start(grid, ArrayRecord([FIRST]), num_rounds=1)


def in_two_stages(grid, context):
    result = current.FedAvg().start(grid, ArrayRecord([FIRST]))
    current.FedAdam().start(grid, result.arrays)


def in_either_branch(grid, context):
    if len(grid.get_node_ids()) == 8:
        Logging().start(grid, ArrayRecord([FIRST]), num_rounds=7)
    else:
        current.FedAdam().start(grid, ArrayRecord([FIRST]))


def waiting(grid, context):
    while len(grid.get_node_ids()) < 9:
        pass


def securely(grid, context):
    DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2))(grid, LegacyContext(context))


def test_a_subclass_that_changes_no_behaviour_and_a_default_workflow_are_taken_over():
    server, settings = captured(in_either_branch)
    assert (server.num_rounds, server.sample_sizes(8), settings) == (7, (4, 8, 2), {})
    server, _ = captured(lambda grid, context: DefaultWorkflow()(grid, LegacyContext(context)))
    assert type(server.strategy) is legacy.FedAvg


@pytest.mark.parametrize(
    ("app", "message"),
    [
        ({"main": starting(current.Bulyan())}, "cannot replay the strategy Bulyan"),
        ({"main": starting(current.FedXgbBagging())}, "FedXgbBagging exchanges trees"),
        ({"main": starting(current.MultiKrum(num_nodes_to_select=3))}, "MultiKrum weighs the 3 models"),
        (
            {"main": starting(current.DifferentialPrivacyServerSideFixedClipping(current.FedAvg(), 1, 1, 8))},
            "strategy DifferentialPrivacyServerSideFixedClipping",
        ),
        ({"main": starting(Decaying())}, "Decaying overrides configure_train of FedAvg"),
        ({"main": lambda grid, context: OwnRounds().start(grid)}, "OwnRounds overrides start"),
        ({"main": lambda grid, context: grid.push_messages([])}, r"uses grid\.push_messages itself"),
        ({"main": lambda grid, context: None}, "without starting a strategy"),
        ({"main": in_a_loop}, "in_a_loop may use the grid again"),
        ({"main": in_two_stages}, "in_two_stages may use the grid again"),
        ({"main": waiting}, "waiting for more than 8 nodes"),
        ({"main": securely}, "fit_workflow SecAggPlusWorkflow would not run"),
        ({"strategy": legacy.QFedAvg()}, "cannot replay the strategy QFedAvg"),
        ({"client_manager": OwnManager()}, "client manager OwnManager"),
    ],
)
def test_rounds_that_would_differ_are_refused_by_name(app, message):
    with pytest.raises(BadSetting, match=message):
        captured(**app)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("from flwr.common import Removed", "another version of Flower"),
        ("import flwr.removed", "another version of Flower"),
        ("import flwr_missing", "Install the app's dependencies"),
    ],
)
def test_a_failed_import_is_put_down_to_flowers_version_or_to_a_dependency(line, advice):
    with pytest.raises(BadSetting, match=advice), _blaming("the ServerApp"):
        exec(line)
