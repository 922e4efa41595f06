"""Each rule on values worked out by hand, and the pipeline around them."""

import inspect
import math
import tracemalloc
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness.chaincode.records import Task, Tensor
from fedwitness.fl_nodes.defenses.accounting import NoisySteps, epsilon_of
from fedwitness.fl_nodes.defenses.base import Aggregator, Defense, RuleContext, RuleFailed
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS, DEFENSES
from fedwitness.fl_nodes.defenses.round_data import Candidate
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.model_file import digest_of_weights
from fedwitness.fl_nodes.strategy import Rules, Strategy
from tests.support.history import model
from tests.support.rules import aggregate as run_round


def context_for(rows, state=None, **more):
    ids = [f"client-{n}" for n in range(len(rows))]
    known = {"global_model": np.zeros(len(rows[0])), "secret_rng": np.random.default_rng(1)} | more
    return RuleContext(1, ids, state={} if state is None else state, rng=np.random.default_rng(0), **known)


def aggregate(name, rows, weights=None, context=None, **settings):
    context = context or context_for(rows)
    result = AGGREGATORS[name](**settings)(np.array(rows, float), np.array(weights or [1.0] * len(rows)), context)
    return pytest.approx(list(result), abs=1e-4), sorted(context.rejected)


def defend(name, rows, context=None, **settings):
    context = context or context_for(rows)
    return DEFENSES[name](**settings).before(np.array(rows, float), np.ones(len(rows)), context), sorted(
        context.rejected
    )


LINE = [[0], [1], [3], [6], [100]]


@pytest.mark.parametrize(
    ("name", "rows", "settings", "expected"),
    [
        ("fedavg", [[0, 2], [4, 6]], {"weights": [1, 3]}, ([3, 5], [])),
        ("median", [[1, 9], [2, 0], [50, 4]], {}, ([2, 4], [])),
        ("median", LINE[:4], {}, ([2], [])),
        ("trimmed-mean", LINE, {"trim": 1}, ([10 / 3], [])),
        ("trimmed-mean", LINE, {"trim": 0.45}, ([3], [])),
        # The Fermat point, from which each side of this triangle is seen under 120 degrees.
        ("geometric-median", [[-1, 0], [1, 0], [0, 50]], {}, ([0, 1 / math.sqrt(3)], [])),
        ("geometric-median", LINE, {"weights": [1, 1, 1, 9, 1]}, ([6], [])),
        # Over the 2 nearest, the scores are 10, 5, 13, 34 and 18245. Over 3, the third would win.
        ("krum", LINE, {}, ([1], [0, 2, 3, 4])),
        ("krum", LINE, {"keep": 3}, ([4 / 3], [3, 4])),
        # Krum takes 4, 3, 1, 9 and 0. Their median is 3, and the three nearest to it are 3, 4 and 1.
        ("bulyan", [[0], [1], [3], [4], [9], [11], [100]], {}, ([8 / 3], [5, 6])),
        ("centered-clipping", [[3, 4], [0, 0.5]], {}, ([0.3, 0.65], [])),
    ],
)
def test_an_aggregator_gives_the_value_worked_out_by_hand(name, rows, settings, expected):
    assert aggregate(name, rows, **settings) == expected


def test_centered_clipping_starts_from_its_last_result():
    context = context_for([[0]])
    assert [aggregate("centered-clipping", [[2.5]], context=context)[0] for _ in range(3)] == [[1], [2], [2.5]]


def test_fltrust():
    rows = [[30, 40], [5, 0], [-1, 1]]  # The cosines with the root are 0.6, 1 and below 0.
    context = context_for(rows, server_data=SimpleNamespace(train=lambda: np.array([2.0, 0])))
    assert aggregate("fltrust", rows, context=context) == ([(0.6 * 1.2 + 2) / 1.6, 0.6 * 1.6 / 1.6], [2])


def test_foolsgold_silences_sybils_and_pardons_who_only_resembles_them():
    rows = [[1, 0, 0], [2, 0, 0], [0.6, 0.8, 0], [0, 0, 1]]
    # The third's cosine of 0.6 is pardoned to 0.36. Its logit, ln(0.64 / 0.36) + 0.5, is above 1.
    assert aggregate("foolsgold", rows) == ([0.3, 0.4, 0.5], [0, 1])
    rows[2] = [0.75, math.sqrt(1 - 0.75**2), 0]
    trust = math.log(0.4375 / 0.5625) + 0.5
    assert aggregate("foolsgold", rows)[0] == [
        trust * rows[2][0] / (1 + trust),
        trust * rows[2][1] / (1 + trust),
        1 / (1 + trust),
    ]


def test_foolsgold_goes_by_the_whole_history():
    state = {}
    aggregate("foolsgold", rows := [[99, 0, 0], [99, 0, 0], [0, 0, 1]], context=context_for(rows, state))
    rows = [[0, 1, 0], [0, -1, 0], [0, 0, 1]]
    assert aggregate("foolsgold", rows, context=context_for(rows, state))[1] == [0, 1]


def test_flame_filters_by_angle_clips_to_the_median_and_adds_noise():
    rows = [[1, 0], [20, 1], [3, -0.3], [0, 2], [-4, 0]]  # Lengths 1, 20.02, 3.015, 2 and 4.
    bound = math.hypot(3, 0.3)
    shrunk = bound / math.hypot(20, 1)
    assert aggregate("flame", rows, noise=0) == ([(4 + 20 * shrunk) / 3, (shrunk - 0.3) / 3], [3, 4])
    wide = np.ones((3, 40_000))
    noisy = AGGREGATORS["flame"](0.01)(wide, np.ones(3), context_for(wide))
    assert noisy.std() == pytest.approx(0.01 * 200, rel=0.02)


def test_norm_clip_clips_or_rejects():
    np.testing.assert_allclose(defend("norm-clip", [[3, 4], [0.3, 0], [0, 0]])[0], [[0.6, 0.8], [0.3, 0], [0, 0]])
    assert defend("norm-clip", [[3, 4], [0.3, 0]], reject=True)[1] == [0]


def test_the_adaptive_bound_follows_the_lengths():
    context = context_for(LINE)
    assert defend("adaptive-clip", LINE, context)[0].ravel().tolist() == pytest.approx([0, 1, 3, 3, 3])
    assert defend("adaptive-clip", [[50]] * 5, context)[0][0, 0] == pytest.approx(3 * math.exp(-0.2 * 0.1))
    assert context.state["bound"] == pytest.approx(3 * math.exp(-0.02 + 0.1))


def test_nearest_neighbour_mixing():
    assert defend("nnm", LINE)[0].ravel().tolist() == [2.5, 2.5, 2.5, 2.5, 27.5]


def test_the_noise_of_both_privacy_defences_has_its_stated_size():
    server, client = (DEFENSES[name](max_norm=2, noise_multiplier=3) for name in ("server-dp", "client-dp"))
    weights = np.array([5.0, 1])
    assert server.before(np.array([[6.0, 8], [1, 0]]), weights, None).tolist() == [pytest.approx([1.2, 1.6]), [1, 0]]
    assert weights.tolist() == [1, 1]
    assert server.after(np.zeros(40_000), context_for([[0]] * 4)).std() == pytest.approx(1.5, rel=0.02)
    noisy = client.on_client(np.full(40_000, 1000.0), np.random.default_rng(0))
    assert noisy.std() == pytest.approx(6, rel=0.02) and abs(noisy.mean() - 0.01) < 0.1


@pytest.mark.parametrize(("multiplier", "releases"), [(1, 1), (4, 9), (10, 2)])
def test_epsilon_solves_the_gaussian_mechanisms_equation(multiplier, releases):
    """Balle and Wang, "Improving the Gaussian Mechanism for Differential Privacy", 2018, theorem 8."""
    epsilon, mu, phi = (
        epsilon_of(NoisySteps(releases, multiplier), delta=1e-5),
        math.sqrt(releases) / multiplier,
        NormalDist().cdf,
    )
    assert phi(mu / 2 - epsilon / mu) - math.exp(epsilon) * phi(-mu / 2 - epsilon / mu) == pytest.approx(1e-5, rel=1e-4)


@pytest.fixture
def pipeline(history):
    def make(aggregator, *defenses, **changes):
        declared = [{"name": type(rule).__name__} for rule in (aggregator, *defenses)]
        task = Task.model_validate(history.task_fields(aggregator=declared[0], defenses=declared[1:], **changes))
        return partial(run_round, Strategy(task, Rules(aggregator, defenses, secret="secret")))

    return make


def candidates(*entries):
    return [
        Candidate(f"client-{n}", count, lambda v=value, s=steps: model(v, s))
        for n, (value, steps, count) in enumerate(entries)
    ]


@pytest.mark.parametrize(
    ("settings", "weight", "steps"),
    [({}, 3, 14), ({"weighting": "equal"}, 2, 12), ({"server_learning_rate": 2.5}, 6, 14)],
)
def test_weighting_and_the_servers_rate_which_never_scales_buffers(pipeline, settings, weight, steps):
    result = pipeline(AGGREGATORS["fedavg"](), **settings)(1, model(1, 100), candidates((0, 10, 1), (4, 15, 3))).weights
    assert (result["w"][0, 0], result["steps"]) == (weight, steps) and (result["w"].dtype, result["steps"].dtype) == (
        "float32",
        "int64",
    )


def test_the_mean_of_large_files_is_the_same_in_parts_as_at_once(pipeline, tmp_path):
    shapes, rng, store = (
        {"z": [300_001], "mean": [2], "a": [500, 601]},
        np.random.default_rng(0),
        ModelStore(tmp_path, "s"),
    )
    tensors = [Tensor(name=name, shape=shape, dtype="float32", buffer=name == "mean") for name, shape in shapes.items()]
    spec = {"name": "wide", "input_mean": [], "input_std": [], "tensors": tensors}
    base, *models = ({name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(4))
    in_memory = [Candidate(f"client-{n}", n + 1, weights.copy) for n, weights in enumerate(models)]
    in_files = [
        replace(one, load=None, open=partial(store.open, store.save(one.load()).sha256, "s", tensors))
        for one in in_memory
    ]
    run = pipeline(AGGREGATORS["fedavg"](), model=spec, server_learning_rate=0.7)
    in_parts, at_once = (run(1, base, given).weights for given in (in_files, in_memory))
    assert digest_of_weights(in_parts) == digest_of_weights(at_once)
    mean = np.average([weights["a"] for weights in models], axis=0, weights=[1, 2, 3])
    np.testing.assert_allclose(in_parts["a"], 0.3 * base["a"] + 0.7 * mean, atol=1e-5)


def test_a_filter_that_leaves_too_few_for_the_next_rule_is_a_skip_and_no_average(pipeline):
    rules = pipeline(AGGREGATORS["krum"](), DEFENSES["norm-clip"](5, reject=True))
    outcome = rules(1, model(0), candidates(*[(1, 0, 1)] * 4, (50, 0, 1)))
    assert outcome.weights is None and "at least 5 updates, and there are 4" in outcome.why_skipped
    assert outcome.excluded == {f"client-{n}": "precondition:Krum" for n in range(4)} | {
        "client-4": "filtered:NormClip"
    }


def test_a_filtered_clients_buffers_are_left_out_too(pipeline):
    rules = pipeline(AGGREGATORS["fedavg"](), DEFENSES["norm-clip"](5, reject=True))
    result = rules(1, model(0), candidates((50, 999, 9), (1, 4, 1))).weights
    assert (result["w"][0, 0], result["steps"]) == (1, 4)


@pytest.mark.parametrize(("result", "message"), [(None, "shape"), (np.zeros(1), "shape"), (np.full(6, np.nan), "NaN")])
def test_a_rule_that_gives_no_update_fails(pipeline, result, message):
    broken = type("Broken", (Aggregator,), {"__call__": lambda *_: result})()
    with pytest.raises(RuleFailed, match=f"Broken failed in round 1.*{message}"):
        pipeline(broken)(1, model(0), candidates((1, 0, 1)))


def test_defences_run_in_order_before_and_after(pipeline):
    class Add(Defense):
        def before(self, updates, weights, context):
            return updates + 1

        def after(self, update, context):
            return update * 10

    rules = pipeline(AGGREGATORS["median"](), DEFENSES["norm-clip"](math.sqrt(6)), Add())
    assert rules(1, model(0), candidates((50, 0, 1))).weights["w"][0, 0] == pytest.approx(20)


@pytest.mark.parametrize("name", [*AGGREGATORS, *sorted(DEFENSES.keys() - {"client-dp", "dp-sgd"})])
@pytest.mark.slow
def test_memory_for_a_hundred_updates_of_a_million_parameters(pipeline, name):
    tensors = [{"name": "w", "shape": [10, 10**5], "dtype": "float32", "buffer": False}]
    spec = {"name": "wide", "input_mean": [], "input_std": [], "tensors": tensors}
    rules = [AGGREGATORS[name]()] if name in AGGREGATORS else [AGGREGATORS["fedavg"](), DEFENSES[name]()]
    pool = np.random.default_rng(0).standard_normal(10**6 + 100, np.float32)
    updates = [
        Candidate(f"client-{n}", 1, lambda n=n: {"w": pool[n : n + 10**6].reshape(10, -1).copy()}) for n in range(100)
    ]
    running, base, root = pipeline(*rules, model=spec), {"w": np.zeros((10, 10**5), np.float32)}, updates[0].load()
    tracemalloc.start()
    try:
        assert running(1, base, updates, root).weights is not None
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= (0.15 if name == "fedavg" else 3) * 100 * 4 * 10**6


def replayed_source(rule):
    steps = (getattr(rule, step) for step in ("before", "after", "__call__") if step in dir(rule))
    return "".join(map(inspect.getsource, steps))


def test_a_built_in_rule_says_whether_it_remembers():
    rules = (AGGREGATORS | DEFENSES).values()
    assert [rule for rule in rules if rule.remembers != ("context.state" in replayed_source(rule))] == []
