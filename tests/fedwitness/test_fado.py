import json
import shutil

import pytest

import fedwitness
from fedwitness.scenarios.loading import load_plan
from tests.support.running import FASHION_MNIST, ROOT, cli, needs_fashion_mnist, read_json, write

CONFIGS = ROOT.parent / "shared" / "methods" / "fado-configs"
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason=f"FADO's own configs are not in {CONFIGS}")

CONFIG = """
    general: {random_seed: [3], use_gpu: False, python_import_folder: python}
    fl_training_process: {rounds: 1, aggregator: mean, agg_learning_rate: 0.25, number_clients: 6, clients_per_round: 6}
    model: {model: nlafl_fashionmnist_tf, batch_size: 32, epochs: 1, learning_rate: 0.5}
    attack_args:
      malicious_clients: 1
      target_class: 7
      model:
        model_attack: my_functions.py
        model_attack_name: nlafl_poison
        poison_count_multiplier: 1
        boost_factor: 10
    anywhere: {dataset: nlafl_fashionmnist, num_pop_clients: 3, mine: one, server_defense_name: clip, clip_norm: 1}
    vary: {mine: [a]}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "python").mkdir()
    shutil.copy(ROOT / "examples" / "my_functions.py", tmp_path / "python")
    return write(tmp_path / "fado.yaml", CONFIG)


def test_the_translation(config):
    plan = load_plan(config, {"mine": ["a", "b"], "data.path": "/data"})
    assert [(choice, scenario.extra) for choice, scenario in plan.runs] == [
        ({"random_seed": 3, "mine": v}, {"mine": v}) for v in "ab"
    ]
    scenario = plan.runs[0][1]
    assert (scenario.seed, scenario.server.weighting, scenario.server.learning_rate) == (3, "equal", 0.25)
    assert (scenario.clients.learning_rate, scenario.data.samples_per_client, scenario.data.path) == (0.1, 400, "/data")
    assert scenario.data.partition.parameters == {"target": 7, "holders": 3, "share": 0.6, "copies": 1, "alpha": 1}
    assert [(attack.name.rpartition("/")[2], attack.clients) for attack in scenario.attacks] == [
        ("label-flip", ["client-3"]),
        ("scale", ["client-3"]),
        ("my_functions.py", 1),
    ]
    assert "Ignored keys: learning_rate." in plan.notes
    assert any(note.startswith("Supplied defaults") and "num_clients_select: 6" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"server_defense_name": "clipp"}, "Did you mean 'clip'"),
        ({"aggregator": "mine.py"}, "classes cannot be run"),
        ({"network_attack": "nlfal"}, "Did you mean 'nlafl'"),
    ],
)
def test_what_cannot_be_translated_is_never_run_as_something_else(config, tmp_path, change, message):
    with pytest.raises(fedwitness.InputError, match=message):
        fedwitness.run(config, tmp_path / "out", change)
    assert not (tmp_path / "out").exists()


@needs_fashion_mnist
def test_a_config_runs_with_the_papers_hook_functions(config, tmp_path):
    (row,) = fedwitness.run(config, tmp_path / "out", {"data.path": FASHION_MNIST, "workers": 2}).rows
    assert (row["status"], row["verdict"], row["warnings"]) == ("completed", "valid", "") and "target_accuracy" in row
    acts = read_json(tmp_path / "out" / row["run"] / "truth.json")["attacks"][2]["acts"]
    assert [act["action"] for act in acts] == ["after-training", "data"]


@needs_configs
def test_the_papers_figure_gives_fifteen_runs_without_loading_data(tmp_path):
    done = cli("run", CONFIGS / "paper-fig4.yaml", "--dry-run", "--json", cwd=tmp_path)
    shown = json.loads(done.stdout)
    assert (shown["runs"], shown["scenario"]["data"]["partition"]["copies"]) == (15, 10)
    assert "num_pop_clients: 15" in done.stderr and "malicious_clients" in done.stderr


@needs_configs
def test_fados_own_nlafl_configs_all_translate():
    plans = {path: load_plan(path) for path in CONFIGS.glob("nlafl_*/*.yaml")}
    assert len(plans) >= 11
    for path, plan in plans.items():
        scenario = plan.runs[0][1]
        drops = [(a.parameters["count"], a.parameters["watch"]) for a in scenario.attacks if a.name == "nlafl"]
        count = 10 if path.parent.name == "nlafl_torch" else 6 if "_emnist" in path.name else 5
        assert drops == ([] if path.name.startswith("baseline") else [(count, 29)])
        assert scenario.metrics[0].parameters["half"]
    assert len(plans[CONFIGS / "nlafl_tf" / "drop_poison_clip_emnist.yaml"].runs) == 45


def test_an_override_pins_the_seed_and_cannot_undo_a_list(config):
    assert "random_seed" not in load_plan(config, {"seed": 1}).axes
    with pytest.raises(fedwitness.InputError, match="labels would be wrong"):
        load_plan(config, {"epochs": [1, 2], "clients.epochs": 3})
