"""`bucketing`, `arc`, `fldetector` and `validation-filter` on values worked out by hand, and rows that are merged."""

import math
import pickle
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness import Aggregator, Defense, RuleContext
from fedwitness.chaincode.records import Task
from fedwitness.fl_nodes.defenses.base import RuleFailed
from fedwitness.fl_nodes.defenses.fldetector import higher_cluster
from fedwitness.fl_nodes.defenses.lbfgs import Hessian
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS, DEFENSES
from fedwitness.fl_nodes.defenses.round_data import Candidate, RoundInputs, Stages
from fedwitness.fl_nodes.learning.engine import Score
from fedwitness.fl_nodes.strategy import Rules, Strategy
from tests.support.history import model


def context_for(clients, round_id=1, **more):
    known = {"global_model": np.zeros(1), "state": {}, "rng": np.random.default_rng(round_id)} | more
    return RuleContext(round_id, [f"client-{n}" for n in clients], **known)


def defend(name, rows, weights=None, dtype=float, context=None, **settings):
    context = context or context_for(range(len(rows)))
    weights = np.array(weights or [1.0] * len(rows))
    return DEFENSES[name](**settings).before(np.array(rows, dtype), weights, context), context


@pytest.mark.parametrize(
    ("faulty", "expected"), [(1, [0, 1, -3, 6, 7, 8, -8]), (2, [0, 1, -3, 6, 7, 7, -7]), (3, [0, 1, -3, 6, 6, 6, -6])]
)
def test_arc_clips_the_longest_to_the_next(faulty, expected):
    rows = [[0], [1], [-3], [6], [7], [8], [-100]]
    assert defend("arc", rows, faulty=faulty)[0].ravel() == pytest.approx(expected)


@pytest.mark.parametrize(("usual", "huge"), [(1e-30, 1e-25), (1e-9, 3e38), (1e30, 3e38)])
def test_arc_clips_lengths_whose_squares_no_float32_holds(usual, huge):
    clipped, _ = defend("arc", [[huge] * 9, [2 * usual] * 9, [usual] * 9], dtype=np.float32)
    np.testing.assert_allclose(clipped[:, 0], [2 * usual, 2 * usual, usual], rtol=1e-6)


def test_bucketing_gives_each_buckets_mean_and_shuffles_anew_in_each_round():
    rows = np.eye(7)
    means, context = defend("bucketing", rows, size=3)
    assert [len(bucket) for bucket in context.merged] == [3, 3, 1] and means.sum(axis=0).all()
    np.testing.assert_allclose(means, [rows[bucket].mean(axis=0) for bucket in context.merged])
    assert defend("bucketing", rows, context=context_for(range(7), 2), size=3)[1].merged != context.merged
    assert defend("bucketing", [[0], [4]], weights=[1.0, 3])[0].tolist() == [[3]]


@pytest.mark.parametrize("size", [2, 3, 6, 7, 10])
def test_a_bucket_of_the_largest_values_stays_finite(size):
    largest = np.finfo(np.float32).max
    assert defend("bucketing", [[largest]] * size, dtype=np.float32, size=size)[0] == pytest.approx(largest)


@dataclass(frozen=True)
class Pairs(Defense):
    """Leaves out the first row, and merges the others as `groups` says."""

    groups: tuple = ((4, 1), (2, 3), (5,))

    def rows_after(self, clients):
        return clients // 2

    def before(self, updates, weights, context):
        context.reject([0])
        context.merge(self.groups)
        return [updates[list(group)].sum(axis=0) / max(1, len(group)) for group in self.groups]


class DropSecond(Aggregator):
    def __call__(self, updates, weights, context):
        self.seen = context.node_ids, context.samples, weights.tolist(), context.said_rejected, updates[:, 0].tolist()
        context.reject([1])
        return updates[[0, 2]].mean(axis=0)


@pytest.fixture
def aggregate(history):
    def run(aggregator, *defenses, **inputs):
        first, *others = [{"name": type(rule).__name__} for rule in (aggregator, *defenses)]
        task = Task.model_validate(history.task_fields(aggregator=first, defenses=others, rules_version=2))
        sent = [Candidate(f"client-{n}", n + 1, partial(model, n, steps=10 * n)) for n in range(6)]
        strategy = Strategy(task, Rules(aggregator, defenses))
        return strategy.aggregate(RoundInputs(SimpleNamespace(round_id=1), [], model(0), sent, **inputs))

    return run


def test_the_rule_after_a_merge_sees_groups_and_the_ledger_clients(aggregate):
    recorded = dict.fromkeys(["client-2", "client-3"], "filtered:DropSecond")
    outcome = aggregate(rule := DropSecond(), Pairs(), recorded=recorded, stages=(stages := Stages()))
    names = ["client-4+client-1", "client-2+client-3", "client-5"]
    assert rule.seen == (names, [7, 7, 6], [3.5, 3.5, 6], [1], [2.5, 2.5, 5])
    assert outcome.excluded == recorded | {"client-0": "filtered:Pairs"}
    assert outcome.seen["DropSecond"] == [f"client-{n}" for n in range(1, 6)]
    assert stages.weights == {"client-1": 1, "client-4": 2.5, "client-5": 6}
    assert (outcome.weights["w"][0, 0], outcome.weights["steps"]) == (3.75, 30)


def test_a_round_with_too_few_buckets_is_skipped_for_all_their_clients(aggregate):
    outcome = aggregate(AGGREGATORS["krum"](), DEFENSES["bucketing"]())
    assert outcome.weights is None and "at least 5 updates, and there are 3" in outcome.why_skipped
    assert outcome.excluded == {f"client-{n}": "precondition:Krum" for n in range(6)}


def test_a_bucket_is_scored_with_its_clients_mean_buffers(aggregate):
    scored = []
    evaluator = SimpleNamespace(evaluate=lambda _, weights: scored.append(int(weights["steps"])) or Score(loss=1.0))
    aggregate(AGGREGATORS["fedavg"](), Pairs(), DEFENSES["validation-filter"](faulty=1), evaluator=evaluator)
    assert scored == [31, 26, 50]


@pytest.mark.parametrize(
    "groups", [((1, 2), (3, 4)), ((1, 2), (2, 3, 4, 5)), ((0, 1, 2, 3, 4, 5),), ((1, 2, 3, 4, 5), ())]
)
def test_a_merge_that_loses_or_repeats_a_row_fails(aggregate, groups):
    with pytest.raises(RuleFailed, match=r"Pairs failed in round 1.*exactly one group"):
        aggregate(AGGREGATORS["fedavg"](), Pairs(groups))


def test_a_merge_that_was_not_announced_fails(aggregate):
    unannounced = type("Unannounced", (Pairs,), {"rows_after": Defense.rows_after})()
    with pytest.raises(RuleFailed, match="defines rows_after"):
        aggregate(AGGREGATORS["fedavg"](), unannounced)


def validated(losses, rows=None, said_rejected=(), is_replay=False, **settings):
    """The global model's loss is 1."""
    by_client = {None: 1.0} | {f"client-{n}": loss for n, loss in enumerate(losses)}
    data = SimpleNamespace(evaluate=lambda _=None, client=None: Score(loss=by_client[client]))
    context = context_for(range(len(losses)), server_data=data, said_rejected=list(said_rejected), is_replay=is_replay)
    defend("validation-filter", rows or [[1]] * len(losses), context=context, **settings)
    return sorted(context.rejected), context.has_near_tie


@pytest.mark.parametrize(
    ("losses", "more", "rejected"),
    [
        ([0.5, 0.9, 0.6, 0.7], {}, []),
        ([0.5, 3, 0.6, 0.7], {}, [1]),
        ([2, 5, 3, 4, 6], {}, [1, 4]),
        ([0.5, math.inf, None, 0.7], {}, [1, 2]),
        ([0.5, 0.4, 0.6, 0.7], {"rows": [[1], [10], [1], [1]]}, [1]),
        ([1, 1, 1, 1], {"rows": [[0]] * 4}, []),
        ([0.5, 0.9, 0.6, 0.7], {"faulty": 3}, [1, 2, 3]),
        ([-5, -3, -4], {"faulty": 1}, [1]),
        # The server may settle a tie either way, and nothing else.
        ([0.5, 2, 2], {"faulty": 1, "said_rejected": [1]}, [1]),
        ([0.5, 2, 2.001], {"faulty": 1, "said_rejected": [1]}, [2]),
    ],
)
def test_the_validation_filter_leaves_out_the_worst(losses, more, rejected):
    assert validated(losses, **more) == (rejected, False)


@pytest.mark.parametrize("said", [[], [1]])
def test_the_server_settles_a_score_of_nearly_0_and_so_cannot_make_a_near_tie(said):
    found = [validated([0.5, loss], said_rejected=said, is_replay=True) for loss in (0.989, 0.99, 0.991)]
    assert found == [([], False), (said, False), ([1], False)]


def test_the_hessian_is_that_of_the_bfgs_recursion():
    rng = np.random.default_rng(0)
    root, steps, probe = rng.normal(size=(8, 8)), rng.normal(size=(3, 8)), rng.normal(size=8)
    changes = -steps @ root @ root.T
    matrix = np.eye(8) * (changes[-1] @ steps[-1]) / (steps[-1] @ steps[-1])
    for step, change in zip(steps, changes, strict=True):
        pushed = matrix @ step
        matrix += np.outer(change, change) / (change @ step) - np.outer(pushed, pushed) / (pushed @ step)
    found, error = Hessian(list(zip(steps, changes, strict=True))).times(probe)
    np.testing.assert_allclose(found, matrix @ probe)
    assert 0 < error < 1e-6


@pytest.mark.parametrize("spread", [1, 1e-2, 1e-4, 1e-6, 0])
def test_the_hessians_bound_covers_rounding_when_steps_repeat_each_other(spread):
    rng = np.random.default_rng(0)
    steps = rng.normal(size=200) + spread * rng.normal(size=(10, 200))
    changes, probe = -steps * rng.uniform(0.1, 1, 200), rng.normal(size=200)
    (one, bound), (other, _) = (
        Hessian(list(zip(steps, changes * (1 + size * rng.normal(size=changes.shape)), strict=True))).times(probe)
        for size in (0, 1e-13)
    )
    assert np.linalg.norm(one - other) <= bound


LOW = [1, 1.02, 0.97, 1.01, 0.99, 1.03, 0.98]


@pytest.mark.parametrize(
    ("scores", "found"),
    [([*LOW, 3, 3.1], [7, 8]), ([*LOW, 0.1], []), (np.linspace(0, 2, 30), []), ([1] * 9, []), ([1] * 8 + [1.001], [])],
)
def test_fldetector_takes_only_a_higher_minority(scores, found):
    context = context_for([])
    assert (sorted(higher_cluster(np.array(scores, float), 1e-7, context)), context.has_near_tie) == (found, False)


def test_fldetector_declares_a_near_tie_wherever_its_choice_jumps():
    def choice(score):
        context = context_for([])
        return len(higher_cluster(np.array([*LOW, score, 3]), 1e-7, context)), context.has_near_tie

    def alone(score):
        context = context_for([])
        return len(higher_cluster(np.array([*LOW, score]), 1e-7, context)), context.has_near_tie

    for decide, low, high in (choice, 1.0, 3.0), (alone, 1.04, 3.0):
        assert decide(low)[0] != decide(high)[0] and not decide(low)[1]
        for _ in range(25):
            middle = (low + high) / 2
            low, high = (middle, high) if decide(middle)[0] == decide(low)[0] else (low, middle)
        assert decide(low)[1] and decide(high)[1]


@pytest.mark.parametrize("drawn", [12, 9])
def test_fldetector_finds_erratic_clients_among_skewed_ones_whoever_is_drawn(drawn):
    """Each client descends to a centre of its own, so the updates of one round say nothing."""
    rng, rule, state, point = np.random.default_rng(0), DEFENSES["fldetector"](start=5), {}, np.full(50, 10.0)
    centres, curvature = 5 * rng.normal(size=(12, 50)), rng.uniform(0.1, 0.2, 50)
    for round_id in range(1, 15):
        cohort = np.sort(rng.permutation(12)[:drawn])
        rows = curvature * (centres[cohort] - point) + (cohort < 2)[:, None] * rng.normal(size=(drawn, 50))
        context = context_for(cohort, round_id, global_model=point, state=state)
        rule.before(rows, np.ones(drawn), context)
        point = point + rule.after(np.delete(rows, list(context.rejected), axis=0).mean(axis=0), context)
        state = pickle.loads(pickle.dumps(state))
        if round_id < 5 or (cohort < 2).any():
            assert set(cohort[list(context.rejected)]) == ({0, 1} & set(cohort) if round_id >= 5 else set())
    assert len(state["pairs"]) == 10 and max(map(len, state["scores"].values())) == 10


@pytest.mark.parametrize("value", [0, 1, 3e38])
def test_fldetector_passes_updates_that_are_all_the_same(value):
    rule, state = DEFENSES["fldetector"](), {}
    for round_id in range(1, 6):
        context = context_for(range(4), round_id, global_model=np.full(3, round_id * min(value, 1.0)), state=state)
        rule.after(rule.before(np.full((4, 3), value, np.float32), np.ones(4), context)[0].astype(float), context)
        assert not context.rejected and not context.has_near_tie
