"""Attacks that bypass a robust rule, since they do not go through the update: frozen tensors, buffers and claims."""

from functools import partial

import numpy as np
import pytest

import fedwitness
from fedwitness.chaincode.records import Task
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS, DEFENSES
from fedwitness.fl_nodes.defenses.round_data import Candidate
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.strategy import Rules, Strategy
from fedwitness.fl_nodes.weights import UnusableModel, values_digest
from scripts import side_doors
from tests.support.history import TENSORS, model
from tests.support.in_process import play
from tests.support.rules import aggregate
from tests.support.running import SMALL, write

ROBUST = [name for name in AGGREGATORS if name != "fedavg"]
GUARDS = ["norm-clip", "adaptive-clip", "nnm", "quarantine"]


@pytest.fixture
def strategy(history):
    def build(name, **changes):
        aggregator, defenses = ("fedavg", [name]) if name in DEFENSES else (name, [])
        rules = {"aggregator": {"name": aggregator}, "defenses": [{"name": defense} for defense in defenses]}
        task = Task.model_validate(history.task_fields(**rules, **{"rules_version": 2, "weighting": "equal"} | changes))
        return Strategy(task, Rules(AGGREGATORS[aggregator](), [DEFENSES[defense]() for defense in defenses]))

    return build


def candidates(models):
    return [Candidate(f"client-{n}", 10, partial(dict, weights)) for n, weights in enumerate(models)]


def honest(count, dtype=np.float32):
    noise = np.random.default_rng(0).normal(0, 0.05, (count, 2, 3))
    return [{"w": (model(0.2)["w"] + own).astype(dtype), "steps": np.array(10 + n % 2)} for n, own in enumerate(noise)]


@pytest.mark.parametrize("name", ROBUST + GUARDS)
def test_the_most_typical_update_does_not_carry_its_buffers_in(strategy, name):
    root = model(0.2, steps=10) if name == "fltrust" else None
    outcome = aggregate(strategy(name), 1, model(0), candidates([model(0.2, steps=10**9), *honest(8)]), root)
    assert outcome.weights["steps"] in (10, 11)


@pytest.mark.parametrize("name", ["foolsgold", "norm-clip", "adaptive-clip"])
def test_one_of_two_does_not_decide_the_buffers(strategy, name):
    outcome = aggregate(strategy(name), 1, model(0), candidates([model(0.2, steps=10**9), *honest(1)]))
    assert outcome.weights["steps"] == 10


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", sorted({*ROBUST, *GUARDS} - {"foolsgold", "robust-lr", "nnm"}))
def test_the_largest_values_that_a_file_may_hold_neither_stop_a_rule_nor_move_it(strategy, history, name, dtype):
    spec = history.task_fields()["model"] | {"tensors": [TENSORS[0] | {"dtype": dtype}, TENSORS[1]]}
    huge = {"w": np.full((2, 3), np.finfo(dtype).max, dtype), "steps": np.array(0)}
    base, (root, *others) = model(0) | {"w": model(0)["w"].astype(dtype)}, honest(9, dtype)
    outcome = aggregate(
        strategy(name, model=spec), 1, base, candidates([huge, *others]), root if name == "fltrust" else None
    )
    np.testing.assert_allclose(outcome.weights["w"], model(0.2)["w"], atol=0.15)


def test_one_client_cannot_end_a_run_under_robust_lr_by_an_overflow(strategy):
    rules, weights, largest = strategy("robust-lr"), model(0), np.finfo(np.float32).max
    for round_id in range(1, 8):  # Nobody agrees with it, so its step is reversed, away from every model.
        huge = {"w": np.full((2, 3), largest, np.float32), "steps": np.array(0)}
        weights = aggregate(rules, round_id, weights, candidates([huge, weights, weights])).weights
    assert (weights["w"] == -largest).all()


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "geometric-median", "centered-clipping", "flame"])
def test_a_rule_that_needs_a_majority_skips_a_round_of_two(strategy, name):
    outcome = aggregate(strategy(name), 1, model(0), candidates(honest(2)))
    assert outcome.weights is None and set(outcome.excluded.values()) == {f"precondition:{name}"}


@pytest.mark.parametrize(
    ("declared", "values", "reason"),
    [
        ({"frozen_sha256": values_digest(np.ones(2))}, [1, 1 + 1e-15], "frozen-changed"),
        ({"nonnegative": True}, [1, -1e-9], "out-of-range"),
    ],
)
def test_a_file_that_goes_through_a_door_is_unusable(history, declared, values, reason):
    tensor = {"name": "t", "shape": [2], "dtype": "float64", "buffer": True} | declared
    task = Task.model_validate(history.task_fields(model=history.task_fields()["model"] | {"tensors": [tensor]}))

    def load(values):
        name = history.store("server", {"t": np.array(values, float)})["weights_file"]
        return load_weights(history.nodes / "server/models" / name, task.model.tensors)

    assert load([1, 1])["t"].tolist() == [1, 1]
    with pytest.raises(UnusableModel) as fault:
        load(values)
    assert fault.value.reason == reason


@pytest.mark.parametrize(
    ("rule", "doors"),
    [
        ("median", ["negative-variance", "scale-inputs", "lone-attacker"]),
        ("geometric-median", ["claim-samples"]),
    ],
)
def test_one_attacker_of_nine_costs_little_and_nobody_else_is_named(rule, doors, tmp_path):
    clean, named = side_doors.measure(rule, None, tmp_path)
    assert clean > 0.7 and not named
    for door in doors:
        accuracy, named = side_doors.measure(rule, door, tmp_path)
        assert clean - accuracy <= side_doors.BAR and named <= {side_doors.ATTACKER}, door


def test_a_client_that_sends_frozen_tensors_is_excluded_and_the_audit_names_it(tmp_path):
    attacks = [{"name": "write-frozen", "clients": ["client-0"]}]
    played = play(tmp_path, rounds=1, model=side_doors.BASE["model"], attacks=attacks)
    assert fedwitness.ledger(tmp_path)[-1]["excluded"] == {"client-0": "too-large"}
    report = played.audit()
    assert (report.verdict, [(f.code, f.node_id) for f in report.findings]) == (
        "valid",
        [("unusable-model", "client-0")],
    )


def test_a_claim_that_excuses_a_long_update_gives_it_no_pull_under_quarantine(strategy):
    base, models = model(0), honest(8)
    liar = Candidate("client-8", 1000, partial(model, 20))
    outcome = aggregate(strategy("quarantine"), 1, base, [*candidates(models), liar])
    np.testing.assert_allclose(outcome.weights["w"], model(0.2)["w"], atol=0.1)


def test_claims_weigh_under_a_robust_rule_only_when_asked_to(run):
    def final_model(attacks, **server):
        return run(rounds=1, defenses=["norm-clip"], server=server, attacks=attacks, report=False).final_model

    claiming = [{"name": "claim-samples", "clients": 1}]
    assert final_model([]) == final_model(claiming) != final_model(claiming, weighting="samples")


def test_a_false_sample_count_gets_no_large_client_excluded(strategy):
    steps, claimed = [0.1, 0.1, 0.1, 1.0, 1.0], [101, 10, 10, 100, 100]
    clients = [Candidate(f"client-{n}", claimed[n], partial(model, step)) for n, step in enumerate(steps)]
    assert not aggregate(strategy("quarantine"), 1, model(0), clients).excluded.keys() - {"client-0"}


def test_a_server_that_signs_a_false_median_gets_a_proof(history, tmp_path):
    history.start(rules_version=2).all_publish()
    history.publish_global(median_test_accuracy=0.75)
    history.all_publish()
    history.publish_global(median_test_accuracy=0.99)
    proofs = [(f.code, f.round_id) for f in fedwitness.audit(tmp_path).findings if f.kind == "proof"]
    assert proofs == [("wrong-figures", 2)]


def test_an_attack_that_trains_in_its_own_way_claims_what_plain_training_gives(run, tmp_path, clean_run):
    code = """
        import numpy as np
        import fedwitness

        class OwnLoop(fedwitness.Attack):
            def attack_training(self, samples, context):
                return {name: np.full_like(values, 0.001) for name, values in context.global_model.items()}
    """
    names = [f"{write(tmp_path / 'own.py', code)}:OwnLoop", "neurotoxin", "free-ride"]
    attacks = [{"name": name, "clients": [f"client-{n}"]} for n, name in enumerate(names)]

    def claims(result):
        figures = "training_accuracy", "test_accuracy", "training_loss"
        return {r["node_id"]: [r[name] for name in figures] for r in fedwitness.ledger(result, 1)}

    assert SMALL["clients"]["count"] == len(names)
    assert claims(run(rounds=1, attacks=attacks, report=False)) == claims(clean_run)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"server": {"aggregator": "median"}}, "median cannot run: it needs at least 3 updates"),
        ({"clients": {"per_round": 1, "decline": [{"above_accuracy": 0.9}]}}, "above_accuracy: it goes by the median"),
    ],
)
def test_a_new_task_in_which_one_client_would_always_decide_is_refused(keys, message, tmp_path):
    with pytest.raises(fedwitness.InputError, match=message):
        fedwitness.run(keys, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_under_a_plain_mean_the_audit_names_who_spoilt_the_buffers(tmp_path):
    result = fedwitness.run(side_doors.scenario("fedavg", "poison-buffers") | {"rounds": 2}, tmp_path / "run")
    (finding,) = fedwitness.audit(result).findings
    assert (finding.code, finding.node_id) == ("outlying-update", "client-0") and "its buffers are" in finding.message
    assert fedwitness.localize(result, 1)[0].accused == ["client-0"]


@pytest.mark.parametrize(("version", "excluded"), [(1, {"client-4": "filtered:quarantine"}), (2, {})])
def test_quarantine_judges_a_converged_round_by_the_version_that_its_task_declares(strategy, version, excluded):
    rules = strategy("quarantine", rules_version=version)
    assert not aggregate(rules, 1, model(0), candidates([model(1.0)] * 5)).excluded
    assert aggregate(rules, 2, model(0), candidates([*[model(0.01)] * 4, model(0.1)])).excluded == excluded
