"""Attacks on data that act once, before the client commits to its samples."""

import pytest

import fedwitness
from fedwitness.experiment.client_data import data_loader
from fedwitness.experiment.experiment import Experiment
from fedwitness.fl_nodes.events import ignore
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.in_process import play
from tests.support.running import SMALL, first_scenario, read_json, write

BEFORE = {"clients": ["client-1"], "before_commitment": True}


def test_it_gives_the_model_of_the_same_poison_in_every_round(tmp_path):
    flip = {"name": "label-flip", "clients": ["client-1"]}
    entries = {"clean": [], "after": [flip], "before": [flip | BEFORE]}
    models = {name: play(tmp_path / name, attacks=attacks).rounds[-1].sha256 for name, attacks in entries.items()}
    assert models["before"] == models["after"] != models["clean"]


def test_a_function_that_draws_and_runs_the_model_gives_the_same_samples_again(run, tmp_path):
    code = """
        import numpy as np

        def attack_data(samples, context):
            kept = samples[np.random.rand(len(samples)) < 0.5 + context.model.evaluate(samples).accuracy]
            return kept.x, context.rng.permutation(kept.y)
    """
    attacks = [{"name": str(write(tmp_path / "shuffle.py", code))} | BEFORE]
    result = run(attacks=attacks, report=False)
    (truth,) = read_json(result.folder / "truth.json")["attacks"]
    assert truth["before_commitment"] and truth["acts"] == [{"round_id": 0, "node_id": "client-1", "action": "data"}]

    folder, experiment = RunFolder(result.folder), Experiment(first_scenario(SMALL | {"attacks": attacks}), ignore)
    samples, _ = data_loader(experiment, Timeline.read(folder).task, folder.nodes, "client-1")()
    assert {record["num_samples"] for record in fedwitness.ledger(result, node="client-1")} == {len(samples)}
    assert len(samples) < len(experiment.shares["client-1"].train)

    with fedwitness.debug(result, result.folder / "scenario.yaml") as debugger:
        debugger.goto(1)
        again = debugger.restart()
    assert again.final_model == result.final_model
    assert read_json(again.folder / "truth.json") == read_json(result.folder / "truth.json")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "sign-flip"}, "before_commitment: sign-flip does not change the samples"),
        ({"name": "neurotoxin"}, "before_commitment: neurotoxin does not change the samples"),
        ({"name": "lone-attacker"}, "before_commitment: lone-attacker also has attack_join"),
        ({"name": "backdoor", "from_round": 2}, "from_round: samples that are poisoned before"),
        ({"name": "backdoor", "to_round": 1}, "to_round: samples that are poisoned before"),
    ],
)
def test_what_is_more_than_poisoned_samples_is_refused(entry, message):
    with pytest.raises(fedwitness.InputError, match=f"attacks.0.{message}"):
        first_scenario(SMALL | {"attacks": [entry | BEFORE]})
