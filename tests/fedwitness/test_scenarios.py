import pytest

from fedwitness import InputError
from fedwitness.fl_nodes.objectives.registry import OBJECTIVES
from fedwitness.scenarios.loading import BUNDLED, parse_overrides
from fedwitness.scenarios.resolving import as_written
from fedwitness.settings.yaml_text import write_yaml
from tests.support.running import first_scenario, write

PLUG_INS = """
    from __future__ import annotations
    from dataclasses import dataclass
    import fedwitness

    @dataclass(frozen=True)
    class Shrink(fedwitness.Attack):
        layers: tuple[str, ...]
        factor: float = 0.5
        sloppy: int = None

        def attack_after_training(self, update, context):
            return update

    class Misspelt(fedwitness.Attack):
        def attack_after_train(self, update, context):
            return update

    class Undecorated(fedwitness.Attack):
        factor: float = 0.5

    class NoAttack:
        pass

    class Foreign:
        def __init__(self, params):
            pass

    class Negative(fedwitness.Regression):
        def loss(self, outputs, targets):
            return -(outputs * targets).mean()
"""


@pytest.fixture
def load(tmp_path):
    write(tmp_path / "mine.py", PLUG_INS)
    write(tmp_path / "broken.py", "import not_installed")

    def load(content, *overrides):
        (tmp_path / "s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return first_scenario(tmp_path / "s.yaml", parse_overrides(overrides))

    return load


def test_every_key_has_its_documented_default(load):
    values = as_written(load("{}"))
    assert values.pop("workers") >= 1
    assert values == {
        "seed": 0,
        "rounds": 5,
        "stop_at_accuracy": None,
        "data": {
            "name": "mnist-sample",
            "path": None,
            "partition": "iid",
            "samples_per_client": None,
            "standardise": True,
            "downloader": None,
            "shaper": None,
        },
        "model": "mlp",
        "clients": {
            "count": 2,
            "per_round": 2,
            "epochs": 1,
            "batch_size": 32,
            "learning_rate": 0.05,
            "optimizer": "sgd",
            "momentum": 0,
            "decline": [],
            "weight_decay": 0,
            "steps": None,
            "schedule": "constant",
            "augment": [],
            "availability": 1,
        },
        "algorithm": "fedavg",
        "objective": {"name": "classification", "metric": "accuracy"},
        "stop_at": None,
        "start_from": None,
        "server": {
            "optimizer": "sgd",
            "aggregator": "fedavg",
            "selector": "uniform",
            "weighting": "auto",
            "learning_rate": 1.0,
            "min_clients": 1,
            "min_samples": 1,
            "round_timeout": 600,
            "evaluate_every": 1,
            "witnesses": 3,
            "fetch_timeout": 10,
        },
        "defenses": [],
        "attacks": [],
        "metrics": [],
        "ledger": "embedded",
        "anchor": None,
        "network": {"tls": True, "interceptor": "relay", "pcap": False, "links": []},
        "device": "cpu",
        "keep_models": "all",
        "secure_aggregation": False,
        "report": True,
        "extra": {},
    }


CLEAN = "seed: 10\nclients:\n  learning_rate: 0.001\nnetwork:\n  tls: false\n"


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "1E-03  # tried 0.01"),
        CLEAN.replace("0.001", '".001"'),
        CLEAN.replace("10", "010"),
        CLEAN.replace("false", "no"),
        CLEAN.replace("false", "FALSE"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}attacks:\nserver:\ndata: mnist-sample\n",
        '{"seed": 10, "clients": {"learning_rate": 1e-3}, "network": {"tls": false}}',
    ],
)
def test_a_file_as_people_write_it_reads_like_the_clean_one(load, variant):
    assert load(variant) == load(CLEAN)
    assert load(variant).clients.learning_rate == 0.001


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("round: 3", "round: unknown key. Did you mean 'rounds'?"),
        ("clients: {learningrate: 1}", "clients.learningrate: unknown key. Did you mean 'learning_rate'?"),
        ("epochs: 3", "Did you mean clients.epochs?"),
        ("clients:\n  count: 3\n  rounds: 3", "belongs at the top level"),
        ("# nothing", "it holds no key"),
        ("data: {path: sets/a}", "data.name: name the data set that data.path holds"),
        ("my_note: 3", "go under `extra`"),
        ("rounds: 0", "rounds: should be greater than or equal to 1, not 0"),
        ("rounds: true", "rounds: expected a number"),
        ("rounds:", "rounds: should be a valid integer"),
        ("data: {samples_per_client: 1.000}", "data.samples_per_client: write a whole number"),
        ("clients:\n  learning_rate: 0,05", "clients.learning_rate: should be a valid number"),
        ("server: {fetch_timeout: 1,5}", "write it with no comma"),
        ("clients: {learning_rate: .nan}", "clients.learning_rate: should be a finite number"),
        ("stop_at_accuracy: 90", "less than or equal to 1"),
        ("stop_at: 95", "stop_at: this goes by accuracy, which is never above 1"),
        ("{objective: regression, stop_at: -1}", "rmse, which is never below 0"),
        ("{objective: next-token, stop_at: 0.9}", "perplexity, which is never below 1"),
        ("{objective: next-token, model: mlp}", "model: mlp does not predict each next token"),
        ("algorithm: FedAdam", "set server.optimizer to adam"),
        ("server: {optimizer: fedavgm}", "set server.optimizer to momentum"),
        ("server: {aggregator: fedprox}", "set algorithm to fedprox"),
        ("server: {optimizer: {name: adam, eta: 0.1}}", "eta: unknown key. Set server.learning_rate"),
        ("server: {optimizer: mine.py:Foreign}", "must be a subclass of fedwitness.ServerOptimizer"),
        ("metrics: [auc]", "auc is always computed under the objective classification or multi-label"),
        ("clients: 4", "clients: expected `key: value` pairs"),
        ("clients: {per_round: 3}", "clients.per_round: 3 is more than clients.count"),
        ("server: {min_clients: 3}", "server.min_clients: 3 is more than"),
        ("data: {name: MNIST}", "data.name: no data set is named 'MNIST'. Did you mean 'mnist'?"),
        ("data: {partition: {name: dirichlet, alpha: 0}}", "data.partition.alpha: should be greater"),
        ("data: {partition: {name: iid, alpha: 1}}", "iid does not take it; dirichlet"),
        ("attacks: [{name: mine.py:Undecorated, factor: 1}]", "needs @dataclass"),
        ("ledger: {orderers: 3}", "ledger.orderers: this is a setting of Fabric"),
        ("model: vgg", "no model is named 'vgg'. Choose from: mlp, cnn,"),
        ("server: {aggregator: krum}", "krum cannot run: it needs at least 5 updates, and there are 2"),
        ("{clients: {count: 5}, server: {aggregator: {name: trimmed-mean, trim: 0.1}}}", "a share of 0.1 to be one"),
        ("{defenses: [server-dp], server: {aggregator: median}}", "holds only with fedavg"),
        ("defenses: [server-dp, adaptive-clip]", "holds only with fedavg"),
        ("clients: {optimizer: adam, momentum: 0.9}", "clients.momentum"),
        ("attacks: [{name: noise, clients: 0.1}]", "is nobody"),
        ("attacks: [{name: noise, clients: 3}]", "more than clients.count"),
        ("attacks: [{name: noise, clients: [1]}]", "give names such as"),
        ("attacks: [mine.py]", "defines none of attack_data"),
        ("sweep: {seed: 3}", "sweep.seed: expected a list"),
        ("sweep: {seed: [1, 1]}", "listed twice"),
        ("sweep: {server.aggregator: [fedavg, medain]}", "Did you mean 'median'?"),
        (f"sweep: {{seed: {list(range(101))}, rounds: {list(range(1, 101))}}}", "at most 10000"),
        ("attacks: [dorp]", "attacks.0.name: no attack is named 'dorp'. Did you mean 'drop'?"),
        (
            "attacks: [{name: drop, client: client-1}]",
            "attacks.0.client: unknown key. Did you mean 'clients'?",
        ),
        ("attacks: [{name: drop, clients: [client-2]}]", "The clients are client-0 to client-1"),
        ("attacks: [{name: drop, clients: []}]", "attacks.0.clients"),
        ("attacks: [{name: drop, from_round: 3, to_round: 2}]", "attacks.0.to_round: 2 comes before"),
        ("attacks: [{name: label-noise, rate: 70}]", "attacks.0.rate: should be less than or equal to 1"),
        ("attacks: [{name: label-noise, direction: both}]", "does not act on traffic"),
        ("attacks: [mine.py:Shrink]", "attacks.0.layers: this key is required"),
        ("attacks: [mine.py:Shrunk]", "Did you mean 'Shrink'?"),
        ("attacks: [mine.py:NoAttack]", "must be a subclass of fedwitness.Attack"),
        ("attacks: [mine.py:Misspelt]", "Did you mean 'attack_after_training'?"),
        ("attacks: [absent.py:Shrink]", "absent.py: No such file"),
        ("attacks: [broken.py:Shrink]", "No module named 'not_installed'"),
        ("rounds: 1\nrounds: 2", 'line 2: while constructing a mapping, found duplicate key "rounds"'),
        ("clients:\n\tcount: 2", "Indent with spaces"),
        ("rounds: 1\n---\nrounds: 2", "line 2: expected a single document"),
        ("- rounds: 1", "expected `key: value` pairs"),
        ("rounds: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("# caf\xe9".encode("latin-1"), "not YAML in UTF-8"),
        ("extra: " + "[" * 5000, "depth"),
        ("extra: &a {a: *a}", "exceeds"),
        (
            "extra:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            "exceeds",
        ),
        ("#" * 2**21, "longer than"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_bad_input_gets_one_message_with_the_file_and_the_cause(load, content, message):
    with pytest.raises(InputError) as caught:
        load(content)
    assert "s.yaml: " in str(caught.value) and message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_stop_at_may_be_any_value_that_the_metric_can_take(load):
    for name, objective in OBJECTIVES.items():
        for metric in objective.directions:
            assert load(f"{{objective: {{name: {name}, metric: {metric}}}, stop_at: 1}}").stop_at == 1
    assert load("{objective: {name: regression, metric: r2}, stop_at: -1}").stop_at == -1
    assert load("{objective: {name: mine.py:Negative, metric: loss}, stop_at: -1}").stop_at == -1


def test_overrides_reach_nested_keys_names_and_lists(load):
    scenario = load(
        "data: {partition: dirichlet}\nattacks: [drop]",
        "data.partition.alpha=1e-1",
        "clients.count=4",
        "attacks.0.clients=[client-3]",
        "network.tls=false",
    )
    assert scenario.data.partition.parameters == {"alpha": 0.1} and not scenario.network.tls
    assert (scenario.clients.per_round, scenario.attacks[0].clients) == (4, ["client-3"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rounds", "write KEY=VALUE"),
        ("rounds=x", r"\(with --set\): rounds"),
        ("attacks.1.rate=1", "list of 1"),
    ],
)
def test_a_bad_override_is_blamed_on_the_override(load, override, message):
    with pytest.raises(InputError, match=message):
        load("attacks: [drop]", override)


def test_an_override_changes_one_place_though_an_alias_shares_it(load):
    scenario = load("attacks: [&a {name: delay, seconds: 2}, *a]", "attacks.0.seconds=3")
    assert [attack.parameters["seconds"] for attack in scenario.attacks] == [3, 2]


def test_paths_follow_the_file_and_overrides_the_current_folder(load, tmp_path, tmp_path_factory, monkeypatch):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    monkeypatch.chdir(elsewhere)
    assert load("data: {name: mnist, path: sets/a}").data.path == str(tmp_path / "sets" / "a")
    assert load("data: mnist", "data.path=sets/a").data.path == str(elsewhere / "sets" / "a")


def test_a_count_or_a_fraction_names_the_same_clients_for_every_attack(load):
    scenario = load("{clients: {count: 10}, attacks: [{name: noise, clients: 3}, {name: scale, clients: 0.3}]}")
    by_count, by_fraction = (scenario.named_clients(attack.clients) for attack in scenario.attacks)
    assert by_count == by_fraction and len(by_count) == 3 and set(scenario.named_clients(2)) < set(by_count)
    assert load("{clients: {count: 10}, seed: 1}").named_clients(3) != by_count


def test_each_data_set_has_its_own_default_model(load):
    assert [load(f"data: {name}").model.name for name in ("mnist", "cifar10", "dbpedia")] == ["mlp", "cnn", "text-cnn"]


def test_a_filled_scenario_reads_back_the_same(load, tmp_path):
    scenario = load("attacks: [drop, {name: mine.py:Shrink, layers: [a]}]\nextra: {when: 2020-01-01, 3: 'no'}")
    assert scenario.attacks[1].name == f"{tmp_path / 'mine.py'}:Shrink"
    assert scenario.attacks[1].parameters == {"layers": ["a"], "factor": 0.5, "sloppy": None}
    assert load(write_yaml(as_written(scenario))) == scenario


def test_an_installed_package_adds_names(load, tmp_path, monkeypatch):
    write(tmp_path / "theirs-1.dist-info" / "METADATA", "Name: theirs\nVersion: 1")
    write(tmp_path / "theirs-1.dist-info" / "entry_points.txt", "[fedwitness.attacks]\nshrink = mine:Shrink")
    monkeypatch.syspath_prepend(tmp_path)
    assert load("attacks: [{name: shrink, layers: []}]").attacks[0].parameters["factor"] == 0.5


def test_bundled_scenarios_load_by_name_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "drop").mkdir()
    assert first_scenario("drop").attacks[0].name == "drop"
    assert {first_scenario(name).data.name for name in BUNDLED} == {"mnist-sample"}
    with pytest.raises(InputError, match="Did you mean 'cheating-server'"):
        first_scenario("cheating_server")
