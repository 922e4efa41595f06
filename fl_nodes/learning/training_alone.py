"""Trains a model on one silo's rows alone, and compares it with the global model on that silo's held-out rows."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..data.samples import Samples
from ..randomness import generator, seed_libraries
from ..round_rules import publishable
from ..weights import Weights
from .engine import Engine, Hyperparameters

_GROUPS = 10
# Student's t for 95%, with one degree of freedom fewer than there are groups.
_T = 2.262
#: On fewer held-out rows, no margin is given.
FEWEST_ROWS = 2 * _GROUPS


@dataclass(frozen=True)
class Comparison:
    """Both models' figures. `difference` is the global model's `metric` minus the other's, with its 95% `margin`."""

    metric: str
    global_model: dict[str, float | None]
    alone: dict[str, float | None]
    difference: float | None
    margin: float | None


def train_alone(
    engine: Engine, start: Weights, samples: Samples, rounds: Iterable[Hyperparameters], seed: int, node_id: str
) -> Weights:
    """Train as each round asked, but from the silo's own last model, and with no defence or noise."""
    weights = start
    for number, settings in enumerate(rounds, 1):
        seed_libraries(generator(seed, number, node_id, "libraries/alone"))
        engine.set_parameters(weights)
        engine.train(samples, settings, generator(seed, number, node_id, "alone"))
        weights = engine.get_parameters()
    return weights


def compare(engine: Engine, global_model: Weights, alone: Weights, held_out: Samples, metric: str) -> Comparison:
    """Score both models by `metric`, or by the loss if these rows give no such figure, as one class gives no AUC.

    The margin is from a jackknife, which leaves out each tenth of the rows in turn.
    """
    groups = np.random.default_rng(0).permutation(len(held_out)) % _GROUPS
    parts = [np.flatnonzero(groups != n) for n in range(_GROUPS if len(held_out) >= FEWEST_ROWS else 0)]
    figures, on_parts = [], []
    for weights in global_model, alone:
        engine.set_parameters(weights)
        score = engine.evaluate(held_out, all_metrics=True)
        found = {} if score.accuracy is None else {"accuracy": score.accuracy}
        figures.append({name: publishable(v) for name, v in {**found, "loss": score.loss, **score.metrics}.items()})
    if all(found.get(metric) is None for found in figures):
        metric = "loss"
    for weights in global_model, alone:
        engine.set_parameters(weights)
        on_parts.append([publishable(engine.evaluate(held_out[part]).of(metric)) for part in parts])
    differences = [found for found in map(_minus, *on_parts) if found is not None]
    margin = _T * math.sqrt((_GROUPS - 1) * statistics.pvariance(differences)) if len(differences) == _GROUPS else None
    return Comparison(metric, figures[0], figures[1], _minus(*(found.get(metric) for found in figures)), margin)


def _minus(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second
