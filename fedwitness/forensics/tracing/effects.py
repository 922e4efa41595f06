"""Measures what each node's updates did to the model's answers, input by input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.samples import Samples

from .margins import Margins, log_odds
from .steps import History

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Effects:
    """The mean changes that a node's update made in a round, with the axes (nodes, inputs, wrong classes).

    A logit is taken less the mean logit, since a common shift changes no answer.
    """

    on_mistakes: Array
    on_references: Array
    on_margins_of_references: Array
    #: For each node and each of its rounds, the `_harm` that it did to the references.
    harms: list[list[float]]


def find_effects(
    history: History,
    margins: Margins,
    nodes: Sequence[str],
    mistakes: NDArray[Any],
    references: Samples,
    wrong_classes: NDArray[Any],
) -> Effects:
    """Add half of each node's part to the model half-way along its round's step, and see what changes."""
    x, count = np.concatenate([mistakes, references.x]), len(mistakes)

    def answers(logits: Array) -> Array:
        odds = [log_odds(torch.from_numpy(logits), np.full(len(x), label)).numpy() for label in wrong_classes]
        return np.array([logits[:, wrong_classes] - logits.mean(axis=1, keepdims=True), np.column_stack(odds)])

    totals, harms = np.zeros((len(nodes), 2, len(x), len(wrong_classes))), [list[float]() for _ in nodes]
    places = {node: place for place, node in enumerate(nodes)}
    for round_id, step in history.steps.items():
        middle = (history.state(history.model(round_id - 1)) + history.state(history.model(round_id))) / 2
        before, gains = margins.logits(middle, x), step.gains()
        for node, trained, buffers in history.parts(round_id):
            # No more than half, so that a variance of BatchNorm's stays above 0.
            after = margins.logits(middle + np.concatenate([gains * trained, buffers]) / 2, x)
            totals[places[node]] += 2 * (answers(after) - answers(before))
            harms[places[node]].append(_harm((after - before)[count:], references.y))
    means = totals / np.reshape(list(map(len, harms)), (-1, 1, 1, 1))
    return Effects(means[:, 0, :count], means[:, 0, count:], means[:, 1, count:], harms)


def _harm(changes: Array, labels: NDArray[Any]) -> float:
    """Return by how many deviations the right classes' logits fell. Favouring one class on all inputs gives 0."""
    present, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    gains = changes[np.arange(len(labels)), labels] - changes[:, present].mean(axis=1)
    mean = np.average(gains, weights=1 / counts[places])
    deviation = np.sqrt(np.average((gains - mean) ** 2, weights=1 / counts[places]))
    return float(-mean / deviation) if deviation else 0.0
