"""Rules, colluders, models and plug-ins in whole runs."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fedwitness
from tests.support.running import DATA, ROOT, cli, needs_data, read_json, read_metrics, write

EXAMPLES = ROOT / "examples"
SEVEN = {"count": 7}
BROKEN = """
    import numpy as np, fedwitness

    class NotANumber(fedwitness.Attack):
        def attack_after_training(self, update, context):
            return {name: delta * np.nan for name, delta in update.items()}

    class Peek(fedwitness.Attack):
        def attack_together(self, updates, context):
            assert context.honest == {} and len(updates) == 2
            return updates

    class Unseeded(fedwitness.Aggregator):
        def __call__(self, updates, weights, context):
            return updates.mean(axis=0) + np.random.default_rng().normal(0, 1e-3, updates.shape[1])

    class DrawsOnce(fedwitness.Aggregator):
        def __init__(self):
            self.factor = np.random.uniform(0.5, 1)

        def __call__(self, updates, weights, context):
            return self.factor * updates.mean(axis=0)

    class KnowsTheHonest(fedwitness.Attack):
        sees_honest = True

        def attack_together(self, updates, context):
            assert list(context.honest) == ["client-2"]
            return updates

    class UnseededChoice:
        def __call__(self, clients, size, context):
            return np.random.default_rng().choice(clients, size, replace=False)
"""


@pytest.fixture
def own(tmp_path):
    return lambda name: f"{write(tmp_path / 'mine.py', BROKEN)}:{name}"


@pytest.mark.parametrize("aggregator", [entry["name"] for entry in fedwitness.catalogue()["aggregators"]])
def test_every_aggregator_learns_past_a_nan_is_replayed_and_cannot_cover_a_cheat(run, own, aggregator):
    attacks = [{"name": own("NotANumber"), "clients": ["client-7"]}, {"name": "replace-global", "from_round": 3}]
    result = run(rounds=3, clients={"count": 8}, server={"aggregator": aggregator}, attacks=attacks, workers=1)
    assert fedwitness.ledger(result)[-1]["excluded"]["client-7"] == "non-finite" and result.metrics[1]["accuracy"] > 0.4
    report = fedwitness.audit(result)
    assert [(f.code, f.round_id) for f in report.findings if f.kind == "proof"] == [("wrong-aggregate", 3)]
    assert report.unchecked == []


def test_colluders_act_once_on_what_they_declare_whatever_the_workers(run, own):
    attacks = [{"name": "ipm", "clients": 2, "epsilon": 2}, {"name": own("Peek"), "clients": 2}]
    keys = {"clients": SEVEN | {"decline": [{"clients": ["client-1"]}]}, "attacks": attacks, "rounds": 1}
    one, three = (run(**keys, workers=n) for n in (1, 3))
    assert one.final_model == three.final_model
    colluders = read_json(one.folder / "truth.json")["attacks"][0]["clients"]
    bias = {
        r["node_id"]: load_file(one.folder / "nodes" / r["node_id"] / "models" / r["weights_file"])["3.bias"]
        for r in fedwitness.ledger(one, 1)
    }
    origin = bias.pop("server")
    honest = np.mean([values - origin for node, values in bias.items() if node not in colluders], axis=0)
    assert len(bias) == 6
    for node in colluders:
        np.testing.assert_allclose(bias[node] - origin, -2 * honest, atol=1e-6)


def test_a_chain_of_defences_is_scored_and_replayed(run):
    defenses = [{"name": "norm-clip", "max_norm": 5, "reject": True}, "adaptive-clip", "nnm"]
    attacks = [
        {"name": "noise", "clients": ["client-0"], "from_round": 2},
        {"name": "label-noise", "clients": ["client-1"], "rate": 0.1},
    ]
    result = run(
        clients=SEVEN,
        defenses=defenses,
        attacks=attacks,
        metrics=["class-accuracy", {"name": "target-accuracy", "target": 4}],
    )
    assert (
        fedwitness.ledger(result)[-1]["excluded"] == {"client-0": "filtered:norm-clip"}
        and result.audit.verdict == "valid"
    )
    first, second = read_metrics(result.folder)
    assert [row["norm-clip_true_positive_rate"] for row in (first, second)] == ["0.0", "0.5"]
    totals = result.summary["metrics"]
    assert (totals["norm-clip_true_positive_rate"], totals["norm-clip_false_positive_rate"]) == (1 / 3, 0)
    assert np.mean([totals[f"accuracy_{n}"] for n in range(10)]) == pytest.approx(result.accuracy)
    assert totals["target_accuracy"] == totals["accuracy_4"]
    assert int(second["bytes_upload"]) == int(second["bytes_download"]) == 7 * fedwitness.ledger(result)[0]["size"]
    assert all(
        float(second[f"seconds_{phase}"]) > 0
        for phase in ("download", "training", "upload", "aggregation", "evaluation")
    )


def test_a_precondition_that_fails_in_a_later_round_is_a_recorded_skip(run):
    result = run(
        clients={"count": 5, "decline": [{"clients": ["client-0"], "rounds": [2]}]}, server={"aggregator": "krum"}
    )
    _, second, last = fedwitness.ledger(result, node="server")
    assert (last["sha256"], last["skipped"], last["excluded"]["client-1"]) == (
        second["sha256"],
        "by-rule",
        "precondition:krum",
    )
    assert "krum could not run" in result.summary["warnings"][0] and result.audit.verdict == "valid"


def test_server_noise_is_replayed_only_with_its_secret(run, tmp_path):
    result = run(
        rounds=3, clients={"count": 4, "per_round": 1}, defenses=[{"name": "server-dp", "noise_multiplier": 2}]
    )
    privacy, cohorts = (
        result.summary["privacy"],
        [r["node_id"] for r in fedwitness.ledger(result) if r["role"] == "local"],
    )
    assert privacy["releases"] == max(map(cohorts.count, cohorts)) and "accuracies" in privacy["covers"]
    secret = result.folder / "private" / "noise.secret"
    assert secret.read_bytes().strip() not in (result.folder / "ledger" / "ledger.sqlite").read_bytes()
    assert "--secret" in cli("audit", result.folder, code=3).stdout
    assert fedwitness.audit(result, secret=write(tmp_path / "wrong", "00")).verdict == "incomplete"
    assert "Verdict: valid" in cli("audit", result.folder, "--secret", secret).stdout


def test_client_noise_needs_no_secret_to_audit(run, clean_run):
    result = run(defenses=[{"name": "client-dp", "noise_multiplier": 0.001, "max_norm": 10}])
    assert result.final_model != clean_run.final_model and abs(result.accuracy - clean_run.accuracy) < 0.1
    assert (result.summary["privacy"]["releases"], fedwitness.audit(result).verdict) == (2, "valid")


def test_one_plug_in_of_each_kind_and_an_audit_that_runs_only_what_it_is_given(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples")
    result = fedwitness.run(folder / "all-kinds.yaml", tmp_path / "run")
    assert (result.audit.verdict, result.summary["warnings"]) == ("valid", [])
    assert (
        result.summary["metrics"]["worst_class"] > 0.9 and result.summary["metrics"]["DropLong_true_positive_rate"] == 1
    )
    assert fedwitness.ledger(result, 2, "server")[0]["cohort"] == [f"client-{n}" for n in (0, 1, 2, 3, 6, 7)]
    assert {u.code for u in fedwitness.audit(result).unchecked} == {"aggregate", "cohort"}
    rules = [
        f"--rule=my_{name}" for name in ("aggregator.py:WithMomentum", "defense.py:DropLong", "selector.py:InTurn")
    ]
    cli("audit", result.folder, *rules, cwd=folder)
    (folder / "my_aggregator.py").write_text((folder / "my_aggregator.py").read_text().replace(") + self", ") - self"))
    assert "not the one that the task declared" in cli("audit", result.folder, *rules, cwd=folder, code=3).stdout


def test_a_users_rule_that_does_not_repeat_gets_an_honest_server_no_proof(run, own):
    result = run(
        clients={"count": 12, "per_round": 6}, server={"aggregator": own("Unseeded"), "selector": own("UnseededChoice")}
    )
    assert (result.audit.verdict, result.audit.findings) == ("incomplete", [])


def test_nor_does_one_that_draws_when_it_is_built(run, own):
    result = run(server={"aggregator": own("DrawsOnce")})
    assert (result.audit.verdict, result.audit.findings) == ("incomplete", [])


def test_a_cheat_is_proved_under_a_users_rule_that_remembers(run):
    server = {"aggregator": f"{EXAMPLES / 'my_aggregator.py'}:WithMomentum"}
    result = run(rounds=3, server=server, attacks=[{"name": "replace-global", "from_round": 2}])
    assert [(f.code, f.round_id) for f in result.audit.findings] == [("wrong-aggregate", 2)]
    assert [(f.code, f.round_id) for f in result.audit.unchecked] == [("aggregate", 3)]  # Its state is unknown by then.


@pytest.mark.parametrize(("aggregator", "defenses"), [("krum", []), ("krum", ["nnm"]), ("bulyan", [])])
def test_ties_between_copies_do_not_cover_a_cheat(run, aggregator, defenses):
    attacks = [{"name": "ipm", "clients": 3, "epsilon": 0.01}, {"name": "replace-global", "from_round": 2}]
    report = run(rounds=2, clients=SEVEN, server={"aggregator": aggregator}, defenses=defenses, attacks=attacks).audit
    proofs = [(f.code, f.round_id) for f in report.findings if f.kind == "proof"]
    assert (proofs, report.unchecked) == ([("wrong-aggregate", 2)], [])


def test_another_attacks_client_is_not_shown_as_honest(run, own):
    attacks = [{"name": own("KnowsTheHonest"), "clients": ["client-0"]}, {"name": "noise", "clients": ["client-1"]}]
    assert run(clients={"count": 3}, attacks=attacks).summary["status"] == "completed"


def test_an_attack_that_colluders_would_overwrite_is_refused(run):
    with pytest.raises(fedwitness.InputError, match="scale cannot act on the update that ipm crafts"):
        run(attacks=[{"name": "ipm", "clients": 1}, {"name": "scale", "clients": 1}])


def test_fltrusts_server_steps_as_far_as_a_client(run):
    def accuracy(aggregator):
        return run(rounds=1, data={"samples_per_client": 1500}, server={"aggregator": aggregator}).accuracy

    assert accuracy("fltrust") > accuracy("fedavg") - 0.02


@pytest.mark.parametrize("example", ["learner", "keras"])
def test_other_engines_train_are_attacked_repeat_and_audit_as_valid(tmp_path, example):
    if example == "keras" and not importlib.util.find_spec("tensorflow"):
        pytest.skip("the extra keras is not installed")
    one, two = (fedwitness.run(EXAMPLES / f"{example}.yaml", tmp_path / str(n), {"workers": n}) for n in (1, 2))
    assert (one.final_model, one.audit.verdict, one.summary["warnings"]) == (two.final_model, "valid", [])
    assert one.accuracy > 0.7


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="the extra keras is not installed")
def test_a_process_that_has_run_tensorflow_can_debug(tmp_path):
    run = fedwitness.run(EXAMPLES / "keras.yaml", tmp_path / "run", {"rounds": 1, "report": False}).folder
    script = f"""
import fedwitness
for _ in range(2):
    with fedwitness.debug({str(run)!r}, {str(run / "scenario.yaml")!r}) as debugger:
        debugger.goto(1)
        debugger.evaluate()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=180)


def test_a_function_can_train_in_the_clients_place(run, tmp_path):
    code = "def attack_training(dataset, context):\n    return [0 * delta for delta in context.train(dataset).values()]"
    result = run(rounds=1, attacks=[{"name": write(tmp_path / "idle.py", code), "clients": ["client-0"]}])
    opening, *_ = records = fedwitness.ledger(result, 1)
    assert [r["node_id"] for r in records[1:] if r["sha256"] == opening["sha256"]] == ["client-0"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error_and_no_fall_back(run):
    with pytest.raises(fedwitness.InputError, match=r"device: .*finds no GPU"):
        run(device="cuda")


def test_an_attack_that_does_not_fit_the_data_is_refused_before_training(run):
    with pytest.raises(fedwitness.InputError, match=r"attacks\.0: there is no class 10"):
        run(attacks=[{"name": "backdoor", "target": 10}])


@needs_data
def test_a_text_model_learns_dbpedias_fourteen_classes(run):
    clients = {"count": 2, "optimizer": "adam", "learning_rate": 0.01}
    result = run(data={"name": "dbpedia", "path": DATA / "dbpedia", "length": 60}, clients=clients)
    assert result.accuracy > 0.75 and result.audit.verdict == "valid"


@needs_data
def test_femnist_trains_by_writer(run):
    data = {"name": "femnist", "path": DATA / "leaf-femnist", "partition": "natural"}
    result = run(rounds=5, data=data, clients={"count": 105, "per_round": 8, "epochs": 3, "batch_size": 10})
    assert result.accuracy > 0.3 and result.audit.verdict == "valid"
    assert max(record["num_samples"] for record in fedwitness.ledger(result) if record["role"] == "local") <= 165
