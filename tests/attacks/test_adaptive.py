"""Attacks that adapt: to the honest updates, to the task's rules, and to the audit."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import fedwitness
from fedwitness.attacks.model.search import maximise
from fedwitness.attacks.registry import ATTACKS
from tests.support.running import read_json, read_metrics, write


def together(attack, honest, state=None):
    """Return what two colluders send. `honest` maps a node to its update."""
    context = SimpleNamespace(
        honest={node_id: {"w": np.array(row, float)} for node_id, row in honest.items()},
        colluders=("x", "y"),
        rng=np.random.default_rng(0),
        state={} if state is None else state,
        note=lambda *_: None,
    )
    size = len(next(iter(honest.values())))
    first, second = attack.attack_together({node_id: {"w": np.zeros(size)} for node_id in "xy"}, context).values()
    assert np.array_equal(first["w"], second["w"])
    return first["w"]


@pytest.mark.parametrize("against", ["std", "mean", "sign"])
@pytest.mark.parametrize(("bound", "pick"), [("least", min), ("greatest", max)])
def test_min_sum_reaches_its_bound_on_the_sum_of_squared_distances(against, bound, pick):
    rows = np.random.default_rng(0).normal(0.5, 1, (4, 30))
    crafted = together(ATTACKS["min-sum"](against=against, bound=bound), dict(zip("abcd", rows, strict=True)))
    assert np.square(rows - crafted).sum() == pytest.approx(pick(np.square(rows - row).sum() for row in rows))
    assert (crafted - rows.mean(axis=0)) @ rows.mean(axis=0) < 0


def test_min_sum_raises_the_weights_by_default_as_its_authors_do():
    honest = {"a": (0, -1), "b": (2, -5), "c": (10, -9)}
    assert (together(ATTACKS["min-sum"](), honest) > [4, -5]).all()


@pytest.mark.parametrize("name", ["mimic", "min-sum"])
@pytest.mark.parametrize("row", [[0, 0], [1, 2]])
def test_identical_updates_are_sent_on(name, row):
    assert together(ATTACKS[name](), dict.fromkeys("abc", row)).tolist() == row


def test_mimic_learns_an_end_of_the_widest_direction_and_keeps_to_that_client():
    attack, state, honest = ATTACKS["mimic"](warmup=3), {}, {"a": (0, 1), "b": (9, 0), "c": (-9, 0), "d": (0, -1)}
    for _ in range(3):
        copied = together(attack, honest, state)
    victim = {9: "b", -9: "c"}[copied[0]]
    assert together(attack, honest | {victim: (0, 0.5), "a": 2 * copied}, state).tolist() == [0, 0.5]
    without = {node_id: row for node_id, row in honest.items() if node_id != victim} | {"d": copied / 3}
    assert together(attack, without, state).tolist() == (copied / 3).tolist()


def test_mimic_copies_a_named_victim_and_refuses_one_that_it_cannot_see_before_training(tmp_path):
    honest = {"a": (0, 1), "b": (9, 0), "c": (-9, 0)}
    assert together(ATTACKS["mimic"](victim="a"), honest).tolist() == [0, 1]
    for victim, why in ("client-99", "no client of this task"), ("client-0", "one of the honest clients"):
        attack = {"name": "mimic", "clients": ["client-0"], "victim": victim}
        with pytest.raises(fedwitness.FedwitnessError, match=why):
            fedwitness.run({"attacks": [attack]}, tmp_path / "run")
        assert not list(tmp_path.rglob("metrics.csv"))


@pytest.mark.parametrize("edge", [0.3, 1.7, 55])
def test_the_search_finds_the_edge_of_a_filter_and_the_start_of_a_plateau(edge):
    assert edge * 0.98 < maximise(lambda strength: strength if strength <= edge else 0.1) <= edge
    assert edge <= maximise(lambda strength: min(strength, edge)) < 2 * edge


OWN = """
    import json, numpy as np, fedwitness

    class Forgetful(fedwitness.Defense):
        '''Keeps state in both places, draws from both generators, and filters long updates.'''
        calls = 0
        def before(self, updates, weights, context):
            self.calls += 1
            context.state["sum"] = context.state.get("sum", 0) + updates.mean(axis=0)
            lengths = np.linalg.norm(updates, axis=1)
            context.reject(lengths > 3 * np.median(lengths))
            factor = context.rng.uniform(0.5, 1) * np.random.uniform(0.5, 1)
            return updates * factor + context.state["sum"] / 9 / self.calls

    class Foresee(fedwitness.Attack):
        '''Notes what it expects of each round. It changes only the last.'''
        sees_honest = True
        def attack_together(self, updates, context):
            long = {node: {name: 50 * delta for name, delta in update.items()} for node, update in updates.items()}
            context.rules.aggregate(long)
            sent = long if context.round_id == 3 else updates
            trial = context.rules.aggregate(sent)
            name = context.tensors[-1].name
            model = (context.global_model[name] + trial.update[name]).tolist()
            expected = {"name": name, "model": model, "excluded": trial.excluded, "scores": context.audit.scores(sent)}
            with open(context.extra["notes"], "a") as file:
                print(json.dumps(expected), file=file)
            return sent
"""


def test_a_trial_foresees_the_server_and_the_audit_and_disturbs_neither(run, tmp_path):
    file, notes = write(tmp_path / "own.py", OWN), tmp_path / "notes"
    result = run(
        rounds=3,
        clients={"count": 5},
        defenses=[f"{file}:Forgetful"],
        server={"aggregator": "centered-clipping"},
        attacks=[{"name": f"{file}:Foresee", "clients": ["client-1"]}],
        extra={"notes": str(notes)},
    )
    assert result.audit.verdict == "valid"  # Its replay of the rules knows of no trial.
    expected = list(map(json.loads, notes.read_text().splitlines()))
    assert [one["excluded"] for one in expected] == [{}, {}, fedwitness.ledger(result)[-1]["excluded"]]
    assert expected[-1]["excluded"] == {"client-1": "filtered:Forgetful"}
    np.testing.assert_allclose(expected[-1]["model"], fedwitness.load_model(result)[expected[-1]["name"]], atol=1e-7)
    for one, found in zip(expected, fedwitness.localize(result), strict=True):
        assert {n: max(s, 0.1) for n, s in one["scores"].items()} == pytest.approx(
            {n: max(s, 0.1) for n, s in found.scores.items()}, abs=1e-3
        )


def test_the_best_z_is_one_that_krum_takes(run):
    result = run(
        clients={"count": 7}, server={"aggregator": "krum"}, attacks=[{"name": "alie", "clients": 2, "z": "best"}]
    )
    (truth,) = read_json(result.folder / "truth.json")["attacks"]
    assert [0.5 < float(act["detail"]) < 10 for act in truth["acts"] if act["action"] == "strength"] == [True, True]
    assert set(fedwitness.ledger(result)[-1]["included"]) < set(truth["clients"])


def test_evasive_attackers_do_harm_and_nobody_is_suspected(run):
    attacks = [
        {"name": "evasive-backdoor", "clients": 2, "to_round": 3},
        {"name": "evasive-poison", "clients": 2, "from_round": 4},
    ]
    result = run(rounds=4, data={"samples_per_client": 400}, clients={"count": 5}, attacks=attacks)
    assert result.audit.findings == [] and not any(found.accused for found in fedwitness.localize(result))
    *_, before, after = read_metrics(result.folder)
    assert float(before["backdoor_success"]) > 0.5 and float(after["accuracy"]) < float(before["accuracy"]) - 0.3
