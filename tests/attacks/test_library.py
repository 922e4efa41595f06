"""Each attack on learning, on values worked out by hand."""

import math
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness import Samples
from fedwitness.attacks.model.alie import paper_z
from fedwitness.attacks.registry import ATTACKS
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.scenarios.loading import load_plan
from tests.support.running import ROOT


def context(**more):
    known = {
        "rng": np.random.default_rng(0),
        "classes": 10,
        "node_id": "b",
        "clients": ("a", "b", "c", "d"),
        "state": {},
    }
    return SimpleNamespace(**known | more)


def update(*values):
    return {"w": np.array(values, float)}


def together(name, honest, own=((9, 9), (9, 9)), origin=(0, 0), **settings):
    attack = ATTACKS[name](**settings)
    seen = {f"h{n}": update(*row) for n, row in enumerate(honest)} if attack.sees_honest else {}
    known = context(honest=seen, cohort=[None] * (len(honest) + len(own)), global_model=update(*origin))
    crafted = attack.attack_together({f"m{n}": update(*row) for n, row in enumerate(own)}, known)
    return np.array([row["w"] for row in crafted.values()])


HONEST = [(1, -2), (3, -2), (5, -8)]  # The mean is (3, -4), and the sample deviation (2, 2√3).


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [9, 8, 0]), ({"source": 1, "target": 7}, [0, 7, 9]), ({"source": 9}, [0, 1, 0]), ({"target": 2}, [2, 2, 2])],
)
def test_label_flip(settings, expected):
    assert (
        ATTACKS["label-flip"](**settings).attack_data(Samples(np.zeros(3), np.array([0, 1, 9])), context()).y.tolist()
        == expected
    )


def test_sign_flip_scale_and_noise():
    assert ATTACKS["sign-flip"](2).attack_after_training(update(1, -3), context())["w"].tolist() == [-2, 6]
    assert ATTACKS["scale"](5).attack_after_training(update(1, -3), context())["w"].tolist() == [5, -15]
    noisy = ATTACKS["noise"](3).attack_after_training(update(*[7] * 40_000), context())["w"]
    assert (noisy.mean(), noisy.std()) == pytest.approx((7, 3), rel=0.02)


def test_alie():
    assert paper_z(50, 24) == pytest.approx(1.43, abs=0.005)  # The quantile of 24/26.
    np.testing.assert_allclose(together("alie", HONEST, z=1.5), [[0, -4 - 3 * math.sqrt(3)]] * 2)


def test_ipm_with_full_and_with_partial_knowledge():
    assert together("ipm", HONEST, epsilon=0.5).tolist() == [[-1.5, 2]] * 2
    assert together("ipm", HONEST, own=[(1, 0), (3, 2)], epsilon=1, knowledge="partial").tolist() == [[-2, -1]] * 2


def test_min_max_goes_exactly_as_far_as_the_benign_are_apart():
    assert together("min-max", [(0, 0), (2, 0), (10, 0)], against="std").tolist() == [pytest.approx([0, 0])] * 2
    assert together("min-max", [(0, 0), (2, 0), (10, 0)]).tolist() == [pytest.approx([10, 0])] * 2
    for against in "gradient-std", "std", "mean", "sign":
        (crafted, _) = together("min-max", HONEST, against=against)
        assert np.linalg.norm(crafted - HONEST, axis=1).max() == pytest.approx(math.hypot(4, 6))


def test_fang_against_the_trimmed_mean():
    # The first weight rises, so it goes under the lowest, 11. The second falls, so it goes over the highest, 2.
    weights = together("fang", HONEST, own=[(9, 9)] * 200, origin=(10, 4)) + np.array([10, 4])
    assert [*weights.min(axis=0), *weights.max(axis=0)] == pytest.approx([5.5, 2, 11, 4], abs=0.1)
    partial = together("fang", [], own=HONEST, knowledge="partial")
    assert ((partial >= [3 - 8, -4 + 6 * math.sqrt(3)]) & (partial <= [3 - 6, -4 + 8 * math.sqrt(3)])).all()


def krum_picks(honest, crafted, faulty):
    rows = np.concatenate([honest, crafted])
    scores = [sum(sorted(((rows - row) ** 2).sum(axis=1))[1 : len(rows) - faulty - 1]) for row in rows]
    return np.argmin(scores) >= len(honest)


def test_fang_against_krum_is_picked_and_twice_its_step_would_not_be():
    honest = np.random.default_rng(0).normal(0.1, 1, (8, 50))
    crafted = together("fang", honest, own=[[0] * 50] * 3, against="krum")
    assert (np.sign(crafted) == -np.sign(honest.mean(axis=0))).all()
    assert krum_picks(honest, crafted, 3) and not krum_picks(honest, 2 * crafted, 3)


@pytest.mark.parametrize(("clients", "colluders"), [(11, 1), (11, 2), (11, 3), (11, 4), (50, 10)])
def test_fang_with_partial_knowledge_is_picked_by_krum(clients, colluders):
    for seed in range(30):
        own, honest = np.split(np.random.default_rng(seed).normal(0.3, 1, (clients, 1000)), [colluders])
        crafted = together("fang", honest, own=own, against="krum", knowledge="partial")
        assert (np.sign(crafted) == -np.sign(own.mean(axis=0))).all() and krum_picks(honest, crafted, colluders)


@pytest.mark.parametrize(("common", "copies"), [(0, 1), (1.5, 2), (2.5, 3)])
def test_fang_with_partial_knowledge_adds_copies_until_krum_picks_one(common, copies):
    # Five updates, each √2 from the others. The more they have in common, the further off is the crafted one.
    own = np.c_[np.eye(5), np.full(5, common**0.5)] + 1e-9
    bound = (3 * 2**0.5 / (4 - copies) + (1 + common) ** 0.5) / 6**0.5
    crafted = together("fang", [], own=own, against="krum", knowledge="partial")
    halvings = math.log2(bound / -crafted[0, 0])
    assert halvings == pytest.approx(round(halvings), abs=1e-6)
    assert krum_picks(own, crafted[:copies], copies) and not krum_picks(own, 2 * crafted[:copies], copies)


@pytest.mark.parametrize(
    ("aggregator", "given", "variant"),
    [
        ("krum", {}, "krum"),
        ("bulyan", {}, "krum"),
        ("median", {}, "trimmed-mean"),
        ("krum", {"against": "trimmed-mean"}, "trimmed-mean"),
    ],
)
def test_fang_follows_the_aggregator_unless_it_is_told_otherwise(aggregator, given, variant):
    values = {"clients": {"count": 7}, "server": {"aggregator": aggregator}, "attacks": [{"name": "fang"} | given]}
    ((_, scenario),) = load_plan(values).runs
    assert scenario.attacks[0].parameters["against"] == variant


def test_the_published_table_attacks_each_aggregator_with_the_variant_of_fang_that_suits_it():
    variants = {
        scenario.server.aggregator.name: attack.parameters["against"]
        for axes in runpy.run_path(ROOT / "scripts/reproduce_tables.py")["SWEEPS"].values()
        if "fang" in str(axes)
        for _, scenario in load_plan({"clients": {"count": 11}, "sweep": axes}).runs
        for attack in scenario.attacks
        if attack.name == "fang"
    }
    assert len(variants) == 10
    assert [rule for rule, variant in variants.items() if variant == "krum"] == ["krum", "bulyan"]


BLANK = Samples(np.zeros((10, 1, 12, 12), np.uint8), np.full(10, 5))


def test_a_backdoor_stamps_and_relabels_its_share_and_is_measured_on_other_classes():
    attack = ATTACKS["backdoor"](target=2, rate=0.3, size=2)
    x, y = attack.attack_data(BLANK, context())
    assert y.tolist().count(2) == 3 and (x[y == 2, 0, :2, :2] == 255).all() and x.sum() == 3 * 4 * 255
    shown, data = [], SimpleNamespace(test=Samples(BLANK.x, np.array([2] * 4 + [5] * 6)))
    known = SimpleNamespace(data=data, evaluate=lambda samples: shown.append(samples) or SimpleNamespace(accuracy=0.5))
    assert attack.measure(known) == {"backdoor_success": 0.5}
    assert shown[0].y.tolist() == [2] * 6 and shown[0].x.sum() == 6 * 4 * 255


@pytest.mark.parametrize("clients", ["abcd", "ab", "abc"])
def test_dba_splits_the_whole_trigger_among_its_clients(clients):
    attack = ATTACKS["dba"](rate=1)
    parts = [
        attack.attack_data(BLANK, context(node_id=node, clients=tuple(clients))).x[0, 0] // 255 for node in clients
    ]
    assert (sum(parts) == attack.trigger(12, 12)).all() and attack.trigger(12, 12).sum() == 16
    assert all(0 < part.sum() < 16 for part in parts)


def test_neurotoxin_never_moves_what_clean_training_moves_most():
    def train(samples, settings=None, start=None):
        if start is None:
            assert (samples.y == 5).all()
            return update(0.1, -7, 0.2, 0.3)
        assert start["w"][1] == 0
        return {"w": start["w"] + 1}

    known = context(train=train, hyperparameters=Hyperparameters(2, 4, 0.1))
    assert ATTACKS["neurotoxin"](avoid=0.25).attack_training(BLANK, known)["w"].tolist() == [6, 0, 6, 6]
