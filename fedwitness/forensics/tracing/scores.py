"""Scores each node by three signs of poison. Honest clients with skewed classes also push a mistake, but show none."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .effects import Array, Effects
from .result import Sign

BOUND = 5.0
# The values at which the signs of wrong labels reach the bound.
_FLIPPED, _CONTRARY = 1.8, 0.55
# Distorted copies are poorer references than real inputs, so a node must stand out so much further from them.
_OF_MADE_UP = 1.5
# Beyond so many nodes the bound grows, as the largest of that many normal values does.
_NODES_OF_THE_BOUND = 20
_RIDGE = 0.3
_FEWEST_OF_A_CLASS = 5
_FEWEST_ROUNDS = 4


@dataclass(frozen=True)
class Evidence:
    """The nodes' effects on the mistakes and on the references, with the right classes of both."""

    effects: Effects
    right: NDArray[Any]
    #: Each mistake's wrong class, and its column in the effects.
    wrong: NDArray[Any]
    columns: NDArray[Any]
    #: None if the references are made up.
    labels: NDArray[Any] | None
    #: Inner products of the mistakes and then the references.
    kernels: Sequence[Array]


def bound_for(nodes: int) -> float:
    return BOUND * math.sqrt(math.log(max(nodes, _NODES_OF_THE_BOUND), _NODES_OF_THE_BOUND))


def scores(evidence: Evidence, has_pushed: NDArray[np.bool_]) -> dict[Sign, Array]:
    """Return each node's score for each sign, on the scale of `BOUND`. `has_pushed` is whether its share is above 0."""
    most = np.where(has_pushed, np.inf, 0)
    signs: dict[Sign, Array] = {"singles-out": np.minimum(singling_out(evidence), most)}
    if evidence.labels is None:
        signs["singles-out"] /= _OF_MADE_UP
    else:
        signs["flips-labels"] = np.minimum(flipping(evidence) * BOUND / _FLIPPED, most)
        signs["contradicts-labels"] = contradicting(evidence) * BOUND / _CONTRARY
    return signs


def singling_out(evidence: Evidence) -> Array:
    """By how many deviations a node raised the wrong class on the mistakes more than on references like them.

    A Gaussian process predicts the first from the second. Its errors on references that are left out give each node's
    own deviation, which is widened for a mistake that is unlike any reference.
    """
    count, columns = len(evidence.wrong), evidence.columns
    kernel = sum((k / (k.diagonal()[count:].mean() or 1) for k in evidence.kernels), np.zeros(()))
    kernel = kernel + _RIDGE * np.eye(len(kernel))
    inverse = np.linalg.inv(kernel[count:, count:])
    weights = inverse @ kernel[count:, :count]
    variances = kernel.diagonal()[:count] - (kernel[count:, :count] * weights).sum(axis=0)
    variances = np.maximum(variances, np.mean(1 / inverse.diagonal()))

    known = evidence.effects.on_references.transpose(0, 2, 1)
    excess = evidence.effects.on_mistakes.transpose(0, 2, 1) - known @ weights
    excess = excess[:, columns, np.arange(count)].mean(axis=1)
    noise = np.mean((known @ inverse) ** 2 / inverse.diagonal(), axis=2)
    deviations = np.sqrt(noise[:, columns] * variances).mean(axis=1)
    return _ratio(excess - _common(excess), deviations)


def flipping(evidence: Evidence) -> Array:
    """How far a node raised the wrong class on references of the right one, and more than on those of the wrong one.

    Those are the classes of the most common mistake, if it makes up a third. The unit is the usual node's deviation
    over all references, or half the node's own if that is more. It must show in both the logit and the margin.
    """
    kinds = Counter(zip(evidence.right, evidence.wrong, evidence.columns, strict=True))
    (((right, wrong, column), count),) = kinds.most_common(1)
    is_right, is_wrong, effects = evidence.labels == right, evidence.labels == wrong, evidence.effects
    if 3 * count < kinds.total() or min(is_right.sum(), is_wrong.sum()) < _FEWEST_OF_A_CLASS:
        return np.zeros(len(effects.harms))

    def sign(changes: Array) -> Array:
        rise = changes[:, is_right].mean(axis=1) - np.maximum(changes[:, is_wrong].mean(axis=1), 0)
        deviations = changes.std(axis=1)
        return _ratio(rise, np.maximum(np.median(deviations), deviations / 2))

    return np.minimum(sign(effects.on_references[..., column]), sign(effects.on_margins_of_references[..., column]))


def contradicting(evidence: Evidence) -> Array:
    """The harm that a node did to the references in its median round. An honest update does some now and then."""
    harm = np.array([np.median(harms) if len(harms) >= _FEWEST_ROUNDS else 0.0 for harms in evidence.effects.harms])
    return np.asarray(harm - _common(harm))


def _common(values: Array) -> float:
    """Return how far above 0 three in four of the nodes are. What most of them do accuses none."""
    return max(0.0, float(np.quantile(values, 0.25, method="lower")))


def _ratio(values: Array, units: Any) -> Array:
    return np.asarray(np.divide(values, units, out=np.zeros_like(values), where=np.greater(units, 0)))
