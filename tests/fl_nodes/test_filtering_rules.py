"""dnc, signguard, robust-lr, lasa and deepsight: values worked out by hand, and what another CPU may change."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.defenses.base import CannotRun, RuleContext
from fedwitness.fl_nodes.defenses.clustering import NOISE, hdbscan, mean_shift
from fedwitness.fl_nodes.defenses.geometry import unforeseen
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS

RULES = ["dnc", "signguard", "robust-lr", "lasa", "deepsight"]
LAYER = {"out.weight": [10, 9], "out.bias": [10]}


def tensors_of(shapes):
    return [Tensor(name=name, shape=shape, dtype="float64", buffer=False) for name, shape in shapes.items()]


def context_of(count=1, **more):
    return RuleContext(1, [f"client-{n}" for n in range(count)], np.zeros(1), {}, np.random.default_rng(0), **more)


def apply(name, rows, shapes=None, said=(), divisions=None, weights=None, **settings):
    rows = np.array(rows, float)
    server = SimpleNamespace(run_models=lambda _: np.ones((3, len(rows), 10)) if divisions is None else divisions)
    tensors = tensors_of(shapes or {"w": [1, rows.shape[1]]})
    context = context_of(len(rows), tensors=tensors, said_rejected=list(said), server_data=server)
    result = AGGREGATORS[name](**settings)(rows, np.array(weights or [1.0] * len(rows)), context)
    return SimpleNamespace(result=result, rejected=sorted(context.rejected), is_near=context.has_near_tie)


def test_dnc_removes_colluders_that_are_nearer_to_the_mean_than_any_honest_update():
    rows = np.random.default_rng(0).normal(size=(20, 400))
    rows[:4] = 0.8 * np.sign(rows[0])
    assert set(np.linalg.norm(rows - rows.mean(axis=0), axis=1).argsort()[:4]) == {0, 1, 2, 3}
    for settings in {}, {"coordinates": 300, "iterations": 3}:
        found = apply("dnc", rows, faulty=4, **settings)
        assert (found.rejected, found.is_near) == ([0, 1, 2, 3], False)
        np.testing.assert_allclose(found.result, rows[4:].mean(axis=0))


def test_dnc_lets_the_server_settle_a_tie_and_nothing_else():
    rows = [[-5, 0], [5, 0], [0, 1], [0, -1], [0, 0]]
    assert [apply("dnc", rows, said=[row]).rejected for row in (0, 1)] == [[0], [1]]
    cheat = apply("dnc", rows, said=[2])
    assert cheat.rejected != [2] and not cheat.is_near
    assert apply("dnc", rows, iterations=2).is_near
    assert apply("dnc", [[-5, 0], [5, 0], [0, 5], [0, -5], [0, 0]]).is_near  # Two singular values tie.


def test_what_a_rule_samples_depends_on_every_model():
    def draw(*digests):
        return unforeseen(context_of(records=[SimpleNamespace(sha256=d) for d in digests])).randint(2**30)

    assert draw("a", "b") == draw("a", "b") != draw("a", "c")


def test_signguard_filters_by_length_and_by_signs_and_clips():
    lengths = [1, 1, 1, 1, 2, 7, 0.05, 1]
    rows = np.outer(lengths, [0.5, 0.5, 0.5, -0.5])
    rows[7] *= -1
    found = apply("signguard", rows)
    assert (found.rejected, found.is_near) == ([5, 6, 7], False)
    np.testing.assert_allclose(found.result, rows[0])
    rows[5] = 3 * rows[0]
    assert apply("signguard", rows).is_near


def test_robust_lr_reverses_the_coordinates_with_too_little_agreement():
    rows = [[1, 1, -1, 0], [2, 1, -2, 0], [3, -8, -3, 4]]
    assert apply("robust-lr", rows, weights=[2, 1, 1]).result.tolist() == [1.75, 1.25, -1.75, -1]
    assert apply("robust-lr", rows, threshold=1).result.tolist() == pytest.approx([2, -2, -2, 4 / 3])


@pytest.mark.parametrize(("count", "threshold"), [(10, 4), (33, 8), (128, 8)])
def test_robust_lr_has_the_papers_thresholds(count, threshold):
    rows = np.less.outer(np.arange(count), [threshold - 1, threshold, count])
    assert np.sign(apply("robust-lr", rows).result).tolist() == [-1, 1, 1]


def test_lasa_sparsifies_matrices_and_filters_each_tensor_apart():
    shapes, usual = {"w": [2, 2], "b": [2]}, [4, 3, 2, 1, 0.1, 0.2]
    rows = [usual] * 3 + [[4, 3, 2, 1, -0.1, -0.2], [-value for value in usual]]
    found = apply("lasa", rows, shapes, sparsity=0.5)
    assert (found.rejected, found.is_near) == ([4], False)
    np.testing.assert_allclose(found.result, [4, 3, 0, 0, 0.1, 0.2])
    # Two pairs lie exactly one deviation from their median.
    assert apply("lasa", [[3, 4], [3, 4], [4, 3], [4, 3]], {"a": [1], "b": [1]}).is_near


def test_lasa_drops_values_that_only_rounding_parts_from_its_cut():
    ties, edge = (apply("lasa", [[9, 1 + gap, 1, 0.5]] * 3, sparsity=0.5) for gap in (3e-16, 1e-12))
    assert (ties.result.tolist(), ties.is_near, edge.is_near) == ([9, 0, 0, 0], False, True)


def trained_on(labels, rng):
    """An output layer's update that moves only these neurons much."""
    scale = np.where(np.isin(np.arange(10), labels), 1, 0.01)
    return np.concatenate([np.repeat(scale, 9), scale]) * (1 + 0.01 * rng.random(100))


def test_deepsight_judges_a_cluster_together_and_a_loner_alone():
    rng = np.random.default_rng(0)
    groups = [range(10)] * 12 + [[0, 1, 2, 3, 4]] * 4 + [[0, 1, 2, 3, 4]] * 2 + [[9]]
    rows = np.array([trained_on(list(labels), rng) for labels in groups])
    rows[12:18].reshape(6, -1)[:, 45:54] = np.array([0.3] * 4 + [0.4] * 2)[:, np.newaxis]  # Two pass with 6 of 10.
    found = apply("deepsight", rows, LAYER)
    assert (found.rejected, found.is_near) == (list(range(12, 19)), False)
    assert apply("deepsight", rows, LAYER, cluster_size=10).rejected == [12, 13, 14, 15, 18]
    lengths = np.linalg.norm(rows, axis=1)
    clipped = rows * np.minimum(1, np.median(lengths) / lengths)[:, np.newaxis]
    np.testing.assert_allclose(found.result, clipped[:12].mean(axis=0))
    with pytest.raises(ValueError, match="DDifs have the shape"):
        apply("deepsight", rows, LAYER, divisions=np.ones((3, 2, 10)))


def test_no_ddifs_that_the_server_signs_make_a_near_tie():
    rng = np.random.default_rng(0)
    rows = np.array([trained_on(labels, rng) for labels in ([3], *[list(range(10))] * 5)])
    divisions = np.zeros((3, 6, 10))
    divisions[:, :, 0] = [0, 0.5, 1, 5, 5.5, 6 + 1e-6 / (1 - 1e-6)]
    assert not apply("deepsight", rows, LAYER, divisions=divisions, cluster_size=2).is_near


def test_deepsight_reads_a_keras_layer_and_one_that_is_not_last():
    rng = np.random.default_rng(0)
    rows = np.array([trained_on(labels, rng) for labels in ([3], *[list(range(10))] * 4)])
    turned = np.hstack([rows[:, :90].reshape(-1, 10, 9).swapaxes(1, 2).reshape(-1, 90), rows[:, 90:]])
    assert apply("deepsight", turned, {"2.kernel": [9, 10], "3.bias": [10]}).rejected == [0]
    longer, shapes = np.hstack([rows, np.ones((5, 4))]), LAYER | {"body.weight": [2, 2]}
    assert apply("deepsight", longer, shapes, layer="out.weight").rejected == [0]
    model = SimpleNamespace(tensors=tensors_of(shapes), encoding=SimpleNamespace(classes=10))
    with pytest.raises(CannotRun, match=r"'body\.weight' has 2 outputs for 10 classes"):
        AGGREGATORS["deepsight"]().check_model(model, "classes")


def test_deepsight_declares_an_energy_at_its_threshold():
    assert apply("deepsight", [[2, 1, 0, 0]] * 3, {"w": [4, 1]}).is_near


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("value", [0, 0.1])
def test_identical_updates_are_their_own_mean_and_no_near_tie(name, value):
    rows = np.full((10, 100), value) * np.linspace(1, 2, 100)
    found = apply(name, rows, LAYER, **{"sparsity": 0} if name == "lasa" else {})
    np.testing.assert_allclose(found.result, rows[0])
    assert not found.is_near and len(found.rejected) == (name == "dnc")


@pytest.mark.parametrize("name", RULES)
def test_other_rounding_changes_no_verdict_even_among_colluders_copies(name):
    rng, near = np.random.default_rng(0), 0
    for _ in range(30):
        rows = rng.normal(size=(14, 100))
        rows[: rng.integers(1, 7)] = 2 * trained_on([0, 1], rng)
        divisions = np.stack([rows[:, -10:]] * 3)
        server = apply(name, rows, LAYER, divisions=divisions)
        rounded = rows * (1 + 2e-16 * rng.integers(-2, 3, rows.shape))
        audit = apply(name, rounded, LAYER, server.rejected, divisions)
        if not audit.is_near:
            assert audit.rejected == server.rejected
            np.testing.assert_allclose(audit.result, server.result, atol=1e-12)
        near += audit.is_near
    assert near <= 1  # Or a server that cheats would get no proof.


def test_mean_shift_finds_the_larger_group_first():
    points = np.array([[0.0, 0], [0.1, 0], [0, 0.1], [0.1, 0.1], [0.05, 0.05], [5, 5], [5, 5.1]])
    assert mean_shift(points).tolist() == [0] * 5 + [1] * 2


def test_hdbscan_finds_groups_of_any_density_in_any_order():
    points, context = np.array([0, 1, 2.1, 3.3, 50, 55, 61, 68, 500]), context_of()
    for order in np.arange(9), np.random.default_rng(0).permutation(9):
        labels = hdbscan(np.abs(np.subtract.outer(points[order], points[order])), 3, context)[order.argsort()]
        assert len({*labels[:4]}) == len({*labels[4:8]}) == 1 and len({*labels}) == 3 and labels[8] == NOISE
    assert not context.has_near_tie


def test_hdbscan_declares_links_that_are_just_apart_and_clusters_that_are_as_stable():
    def is_near(points, least):
        hdbscan(np.abs(np.subtract.outer(points, points)), least, context := context_of())
        return context.has_near_tie

    assert is_near([0, 1, 2 + 1e-6 / (1 - 1e-6), 9], 1)
    assert is_near([0, 1e-5, 2e-5 + 1e-11 + 2e-15, 9], 1)  # Rounding is a larger share of a short distance.
    # The first two triples last from a density of 1/1.6 to 1, and together from 1/4 to 1/1.6.
    triples = [np.add.outer([0, 2.6, third], [0, 0.5, 1]).ravel() for third in (7.6, 7.7)]
    assert [is_near(points, 2) for points in triples] == [True, False]
