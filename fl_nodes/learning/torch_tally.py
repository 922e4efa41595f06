"""Keeps a PyTorch model's logits from batch to batch, until they are judged."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..objectives.base import Objective
from .engine import Score
from .scoring import Tally

_JUDGED_AT_ONCE = 2**20


class BufferedTally(Tally):
    """Judges outputs many batches at a time, but never holds them all: there may be 10,000 classes."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._outputs: list[NDArray[Any]] = []
        self._targets: list[NDArray[Any]] = []

    def add_tensor(self, outputs: torch.Tensor, targets: NDArray[Any]) -> None:
        self._outputs.append(kept(outputs))
        self._targets.append(targets)
        if len(self._outputs) * outputs.numel() >= _JUDGED_AT_ONCE:
            self._flush()

    def score(self) -> Score:
        self._flush()
        return super().score()

    def _flush(self) -> None:
        if self._outputs:
            self.add(np.concatenate(self._outputs), np.concatenate(self._targets))
        self._outputs, self._targets = [], []


def kept(logits: torch.Tensor) -> NDArray[Any]:
    """Copy logits that outlast their batch out of PyTorch's memory.

    A tensor's small parts lie between the batch's activations. While they last, glibc cannot use that memory for the
    next batch's aligned blocks, and the process grows with every batch.
    """
    return np.array(logits.detach().cpu().numpy())
