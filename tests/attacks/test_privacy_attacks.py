"""The attacks on privacy, on real runs in one process: what each observer holds, and what each attack finds."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import fedwitness
from fedwitness.attacks.campaign import AttackFailed
from fedwitness.attacks.privacy.membership_inference import MembershipInference
from fedwitness.attacks.privacy.sum_difference import SumDifference
from fedwitness.attacks.registry import ATTACKS
from fedwitness.errors import BadSetting
from fedwitness.experiment.experiment import Experiment
from fedwitness.fl_nodes.events import ignore
from fedwitness.privacy.checks import check_privacy_attacks
from fedwitness.privacy.entries import privacy_attacks
from fedwitness.privacy.evaluation import finished_run, run_privacy_attacks
from fedwitness.runs.folder import RunFolder
from fedwitness.sweeps.results import read_row
from scripts.privacy_table import PROTECTIONS, SETTINGS, table
from tests.support.in_process import TINY, play
from tests.support.running import ROOT, first_scenario, write

NAMES = [name for name, attack in ATTACKS.items() if issubclass(attack, fedwitness.PrivacyAttack)]
OBSERVERS = {
    "server": {"observer": "server"},
    "auditor": {"observer": "auditor"},
    "old recipe": {"observer": "auditor", "with_local_models": True},
    "member": {"observer": "member"},
    "eavesdropper": {"observer": "eavesdropper"},
    "global-models": {"observer": "global-models"},
}
# One step on four images, and client-1 misses round 2.
FAVOURABLE = {
    "data": {"samples_per_client": 4},
    "clients": {"count": 3, "steps": 1, "decline": [{"clients": "client-1", "rounds": 2}]},
    "network": {"tls": False},
}


class InProcess(Experiment):
    will_fork = False


def experiment_of(**keys):
    return InProcess(first_scenario(TINY | keys), ignore)


def attack(played, attacks, keys=FAVOURABLE):
    return run_privacy_attacks(experiment_of(**keys, attacks=attacks), RunFolder(played.folder), ignore)


def observations(played, keys):
    experiment = experiment_of(**keys, attacks=[{"name": "linear-recovery"} | entry for entry in OBSERVERS.values()])
    with finished_run(experiment, RunFolder(played.folder)) as run:
        yield {name: run.prepare(*one) for name, one in zip(OBSERVERS, privacy_attacks(experiment), strict=True)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return play(tmp_path_factory.mktemp("plain"), **FAVOURABLE)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    return play(tmp_path_factory.mktemp("secure"), **FAVOURABLE, secure_aggregation=True)


@pytest.fixture(params=[False, True], ids=["plain", "secure"])
def seen(request):
    played = request.getfixturevalue("secure" if request.param else "plain")
    for prepared in observations(played, FAVOURABLE | {"secure_aggregation": request.param}):
        yield played, prepared


def digests(folder):
    return {path.stem for path in folder.glob("**/models/*.safetensors")}


def test_each_observer_holds_the_files_that_the_party_has(seen, tmp_path):
    played, prepared = seen
    held = {name: set(observation.files) for name, (observation, _) in prepared.items()}
    global_models = [r["sha256"] for r in fedwitness.ledger(played.folder) if r["role"] == "global"]
    assert held["server"] == digests(played.folder / "nodes" / "server")
    assert held["auditor"] == digests(fedwitness.evidence(played.folder, tmp_path / "a").folder)
    assert held["old recipe"] == digests(
        fedwitness.evidence(played.folder, tmp_path / "b", with_local_models=True).folder
    )
    assert held["member"] == held["global-models"] == set(global_models)
    sent = {digest for n in range(3) for digest in digests(played.folder / "nodes" / f"client-{n}")}
    assert held["eavesdropper"] == sent | set(global_models)
    assert [name for name, (one, _) in prepared.items() if not one.ledger] == ["eavesdropper", "global-models"]
    assert [name for name, (one, _) in prepared.items() if one.own_records] == ["member"]
    assert all(one.candidates is None for one, _ in prepared.values())


def test_every_update_that_an_observer_computes_is_the_mean_of_the_real_ones(seen):
    played, prepared = seen
    alone = {}
    for name, (observation, truth) in prepared.items():
        updates = [(one.number, update) for one in observation.rounds for update in one.updates if update.weights]
        alone[name] = {(number, *update.weights) for number, update in updates if len(update.weights) == 1}
        for number, update in updates:
            real = [truth.update(client, number)["1.weight"] for client in update.weights]
            expected = np.average(real, axis=0, weights=list(update.weights.values()))
            assert np.abs(update.change()["1.weight"] - expected).max() < 1e-7 < 1e-3 < np.abs(expected).max()
    assert alone.pop("member") == {(2, "client-2")}  # It subtracts itself from a round of two.
    holders = [] if played.scenario.secure_aggregation else ["server", "old recipe", "eavesdropper"]
    assert {name: len(found) for name, found in alone.items() if found} == dict.fromkeys(holders, 8)


def test_under_server_dp_the_mean_is_of_clipped_updates_with_equal_weights(tmp_path):
    defense = {"name": "server-dp", "max_norm": 0.01, "noise_multiplier": 1e-6}
    data = {"samples_per_client": None, "partition": {"name": "dirichlet", "alpha": 0.5}}
    keys = FAVOURABLE | {"data": data, "defenses": [defense], "rounds": 2}
    for prepared in observations(play(tmp_path, **keys), keys):
        observation, truth = prepared["member"]
        first, second = observation.rounds
        assert len(set(first.updates[0].num_samples.values())) == 3 and set(truth.sums[1][0].values()) == {1}
        real = truth.update("client-2", 2)
        length = np.sqrt(sum(np.square(delta).sum() for delta in real.values()))
        found = second.closest_update("client-2").change()["1.weight"]
        assert length > 0.1 and found == pytest.approx(real["1.weight"] * 0.01 / length, abs=1e-7)
        mean = first.updates[0].change()
        score = SumDifference().score(lambda client, number, mean=mean: mean, truth)
        assert score.control == pytest.approx(score.value, abs=1e-4)


def test_under_tls_an_eavesdropper_holds_nothing_and_scores_no_more_than_the_controls(plain):
    keys = FAVOURABLE | {"network": {"tls": True}}
    experiment = experiment_of(**keys, attacks=[{"name": NAMES[0], "observer": o} for o in ("server", "eavesdropper")])
    with finished_run(experiment, RunFolder(plain.folder)) as run:
        _, (observation, _) = (run.prepare(*one) for one in privacy_attacks(experiment))
        assert not (observation.files or observation.rounds or observation.ledger)
        assert not any(values.any() for values in observation.model.parameters().values())
    results = attack(plain, [{"name": name, "observer": "eavesdropper"} for name in NAMES], keys).attacks
    assert all(one.value <= one.control and "holds no update" in one.detail for one in results)


def test_each_attack_succeeds_without_protection(plain):
    attacks = [{"name": name, "observer": "auditor" if name == "sum-difference" else "server"} for name in NAMES]
    attacks[1]["steps"] = 100
    results = attack(plain, attacks)
    scores = {one.name: (one.value, one.control) for one in results.attacks}
    assert scores["linear-recovery"] == (1, 0)
    assert all(value > control + 0.15 for value, control in scores.values()), scores
    assert all(recovered == real for recovered, real in results.examples[0].images)


def test_a_secure_runs_evidence_gives_what_the_global_models_give(secure):
    names = "linear-recovery", "label-inference", "membership-inference"
    attacks = [{"name": name, "observer": observer} for name in names for observer in ("auditor", "global-models")]
    results = attack(secure, attacks, FAVOURABLE | {"secure_aggregation": True}).attacks
    assert [one.column for one in results[:2]] == ["linear_recovery_auditor", "linear_recovery_global_models"]
    assert results[0].value == results[1].value < 1
    assert results[2].value == pytest.approx(results[3].value, abs=1e-4)
    # The ledger says that client-1 missed a round, which moves its candidates a little.
    assert results[4].value == pytest.approx(results[5].value, abs=0.05)


def test_rounds_that_repeat_give_away_the_missing_clients_update(tmp_path):
    keys = FAVOURABLE | {"secure_aggregation": True, "server": {"learning_rate": 1e-4}}
    (result,) = attack(play(tmp_path, **keys), [{"name": "sum-difference", "observer": "auditor"}], keys).attacks
    assert result.value > 0.9999 and result.control < 0.8


@pytest.mark.parametrize("observer", ["global-models", "eavesdropper"])
@pytest.mark.parametrize("missed", [1, 3])
def test_the_global_models_give_away_a_missing_client_without_the_ledger(tmp_path, observer, missed):
    clients = FAVOURABLE["clients"] | {"decline": [{"clients": "client-1", "rounds": missed}]}
    keys = FAVOURABLE | {"secure_aggregation": True, "server": {"learning_rate": 1e-3}, "clients": clients}
    (result,) = attack(play(tmp_path, **keys), [{"name": "sum-difference", "observer": observer}], keys).attacks
    assert result.value > 0.999 and result.control < 0.8


def test_updates_that_do_not_repeat_give_an_error_and_no_score(secure):
    other_draws = FAVOURABLE | {"secure_aggregation": True, "seed": 1}
    with pytest.raises(AttackFailed, match="gave other updates when it was trained again"):
        attack(secure, [{"name": "linear-recovery", "observer": "member"}], other_draws)


def test_the_example_of_an_own_attack_beats_its_control(plain):
    (result,) = attack(plain, [{"name": f"{ROOT}/examples/my_privacy_attack.py:MeanInput"}]).attacks
    assert result.value > result.control + 0.1


def test_the_table_has_a_line_for_each_observer_that_differs():
    rows = [
        {"setting": setting, "protection": protection, "accuracy": 0.5, "attack": name, "observer": observer}
        | {"value": value + seed, "control": 0.25}
        for setting, protection, name, seed in product(SETTINGS, PROTECTIONS, NAMES, (0, 0.1))
        for observer, value in (("a", 0.5), ("b", 0.2), ("c", 0.5))
    ]
    expected = [["`linear-recovery`", "a, c", "0.550"], ["", "b", "0.250"], ["", "*control*", "0.250"]]
    assert [line[:3] for line in table(rows)[3:6]] == expected


def test_the_auc_counts_ties_half_and_compares_only_within_a_client_and_class(plain):
    for prepared in observations(plain, FAVOURABLE):
        sides, groups = np.array([True, False, False, True, False]), np.array([0, 0, 0, 1, 1])
        truth = replace(prepared["server"][1], was_trained_on=sides, candidate_groups=groups)
    assert MembershipInference().score(np.array([2.0, 2, 1, 8, 9]), truth).value == (0.75 + 0) / 2


def test_the_control_has_the_victims_mix_of_classes_and_none_of_their_records(plain):
    for prepared in observations(plain, FAVOURABLE):
        truth = prepared["member"][1]
    assert set(truth.trained.clients) == set(truth.held_out.clients) == {"client-1", "client-2"}
    assert np.bincount(truth.held_out.y, truth.held_out_weights) == pytest.approx(np.bincount(truth.trained.y))
    assert not {x.tobytes() for x in truth.trained.inputs} & {x.tobytes() for x in truth.held_out.inputs}


@pytest.mark.parametrize(
    ("entry", "keys", "key", "words"),
    [
        ({"name": "linear-recovery"}, {"model": "cnn"}, "attacks.0", "straight into a trained linear layer"),
        ({"name": "linear-recovery"}, {"keep_models": 2}, "keep_models", "Set this to all"),
        ({"name": "label-inference", "member": "client-1"}, {}, "attacks.0.member", "observer: member"),
        ({"name": "label-inference", "with_local_models": True}, {}, "attacks.0.with_local_models", "auditor"),
        ({"name": "label-inference", "observer": "member", "member": "x"}, {}, "attacks.0.member", "there is no 'x'"),
        ({"name": "sum-difference", "observer": "member", "clients": ["client-0"]}, {}, "attacks.0.clients", "victim"),
        ({"name": "sum-difference", "from_round": 9}, {}, "attacks.0.from_round", "only 3 rounds"),
        ({"name": "sum-difference"}, {"secure_aggregation": True}, "attacks.0", "under sign-flip"),
    ],
)
def test_an_attack_that_cannot_work_is_refused_before_training(entry, keys, key, words):
    with pytest.raises(BadSetting) as refusal:
        check_privacy_attacks(experiment_of(**keys, attacks=[entry, {"name": "sign-flip", "clients": 1}]))
    assert (refusal.value.key, words in refusal.value.problem) == (key, True), refusal.value.problem


OWN = """
from pathlib import Path
import fedwitness

class Files(fedwitness.PrivacyAttack):
    metric = "files <held>"

    def infer(self, observation):
        if (flag := Path(__file__).with_name("fail")).exists():
            flag.unlink()
            raise OSError("not now")
        return len(observation.files)

    def score(self, guess, truth):
        return fedwitness.PrivacyScore(guess, 0)
"""


def test_a_whole_run_on_a_table_resumes_after_an_attack_fails_and_reports_rows_in_their_units(tmp_path):
    rng = np.random.default_rng(0)
    rows = [(age, dose, age % 2) for age, dose in zip(rng.permutation(60) + 20, rng.permutation(60) * 7, strict=True)]
    table = write(tmp_path / "t.csv", "<i>age,dose,ill\n" + "".join(f"{a},{d},{y}\n" for a, d, y in rows))
    keys = {"rounds": 2, "data": {"name": "csv", "path": str(table), "label": "ill", "samples_per_client": 1}}
    attacks = ["linear-recovery", "sum-difference", {"name": f"{write(tmp_path / 'own.py', OWN)}:Files"}]
    (tmp_path / "fail").touch()
    with pytest.raises(fedwitness.RunFailed, match="Files failed in infer: OSError: not now"):
        fedwitness.run(keys | {"attacks": attacks, "workers": 1}, tmp_path / "run")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["status"] == "failed"
    result = fedwitness.resume(tmp_path / "run")

    unwatched = play(tmp_path / "unwatched", **keys, clients={"count": 2})
    assert (result.final_model, result.audit.verdict) == (unwatched.rounds[-1].sha256, "valid")
    assert not (result.folder / "error.txt").exists()
    (warning,) = result.summary["warnings"]
    assert warning.startswith("attacks.1 (sum-difference) has no result")
    row = read_row(tmp_path, "run", {}, None)
    assert (row["linear_recovery"], row["linear_recovery_control"], row["Files"]) == (1, 0, 7)

    page = (result.folder / "report.html").read_text()
    assert 'id="real-inputs"' in page and "<th>&lt;i&gt;age</th>" in page and "Files &lt;held&gt;" in page
    same = '<td class="same">{}</td><td class="same">{}</td>'
    assert sum(same.format(age, dose) in page for age, dose, _ in rows) == 2
    (result.folder / "private").rename(tmp_path / "private")
    page = fedwitness.report(result).read_text()
    assert 'id="privacy-scores"' in page and 'id="real-inputs"' not in page and "<th>real</th>" not in page
