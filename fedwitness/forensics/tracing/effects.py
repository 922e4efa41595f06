"""Measures what each node's updates did to the model's answers, input by input."""

from collections import Counter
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
    """The mean change that a node's update made in a round. Each array's first two axes are the nodes and the inputs.

    The third axis has the wrong classes. A logit is taken less the mean logit, since a common shift changes no answer.
    """

    logits: Array
    margins: Array
    #: Of each input's right class, less the mean of the classes that the references have.
    right_logits: Array

    def __getitem__(self, inputs: slice) -> "Effects":
        return Effects(self.logits[:, inputs], self.margins[:, inputs], self.right_logits[:, inputs])


def find_effects(
    history: History,
    margins: Margins,
    nodes: Sequence[str],
    samples: Samples,
    wrong_classes: NDArray[Any],
    present: NDArray[Any],
) -> Effects:
    """Add half of each node's part to the model half-way along its round's step, and see what changes.

    `present` are the classes that the references have.
    """
    width = len(wrong_classes)

    def answers(state: Array) -> Array:
        logits = margins.logits(state, samples.x)
        odds = [log_odds(torch.from_numpy(logits), np.full(len(logits), label)).numpy() for label in wrong_classes]
        right = logits[np.arange(len(logits)), samples.y] - logits[:, present].mean(axis=1)
        return np.column_stack([logits[:, wrong_classes] - logits.mean(axis=1, keepdims=True), *odds, right])

    totals, counts = {node: np.zeros((len(samples), 2 * width + 1)) for node in nodes}, Counter[str]()
    for round_id, step in history.steps.items():
        middle = (history.state(history.model(round_id - 1)) + history.state(history.model(round_id))) / 2
        before, gains = answers(middle), step.gains()
        for node, trained, buffers in history.parts(round_id):
            # No more than half, so that a variance of BatchNorm's stays above 0.
            totals[node] += 2 * (answers(middle + np.concatenate([gains * trained, buffers]) / 2) - before)
            counts[node] += 1
    means = np.array([totals[node] / counts[node] for node in nodes])
    return Effects(means[..., :width], means[..., width:-1], means[..., -1])
