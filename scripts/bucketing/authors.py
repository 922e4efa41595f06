"""Runs the authors' own program for a few steps, and compares its model with ours.

Their folder is a copy of epfml/byzantine-robust-noniid-optimizer. It gets the images from us, in place of torchvision.
"""

import contextlib
import importlib
import io
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from fedwitness.fl_nodes.defenses.geometry import unforeseen
from fedwitness.fl_nodes.randomness import generator

from .training import ATTACKERS, CLIENTS, Split, Training

NAMES = {"fedavg": "avg", "krum": "krum", "median": "cm", "geometric-median": "rfa", "centered-clipping": "cp"}
NAMES["authors-krum"] = "krum"
# Two epochs, so that the shuffle between them is compared too.
EPOCHS = 2


class _Images(torch.utils.data.TensorDataset):
    """Stands in for torchvision's MNIST."""

    classes = range(10)
    split: Split

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__(self.split.x, self.split.y)
        self.targets = self.split.y


def compare(folder: Path, data: Split, rule: str, size: int, seed: int, steps: int) -> tuple[float, float, float]:
    """Return how far the two models end apart, as a share of their way, and each side's CPU seconds for a step."""
    task = Training(data, rule, size, seed, victim=0).strategy.task
    rngs = (generator(task.cohort_rule.seed, n + 1, "rule", "bucketing/before") for n in range(EPOCHS * steps))
    orders = (unforeseen(SimpleNamespace(rng=rng, records=())).permutation(len(CLIENTS)).tolist() for rng in rngs)

    def our_shuffle(rows: list[int]) -> None:
        rows[:] = next(orders)

    with mock.patch("numpy.random.shuffle", our_shuffle):
        theirs, victim, their_seconds = _run(folder, data, NAMES[rule], size, seed, steps)
    ours = Training(data, rule, size, seed, victim)
    first, started = ours.model, time.process_time()
    taken = sum(1 for epoch in range(EPOCHS) for _ in ours.epoch(epoch, steps))
    seconds = time.process_time() - started
    gap = np.linalg.norm(ours.model - theirs) / np.linalg.norm(theirs - first)
    return float(gap), seconds / taken, their_seconds / taken


def _run(folder: Path, data: Split, rule: str, size: int, seed: int, steps: int) -> tuple[np.ndarray, int, float]:
    """Return their final model, the client that their attackers copied, and the CPU seconds of their training."""
    _Images.split = data
    sys.modules.setdefault("torchvision", mock.Mock(datasets=SimpleNamespace(MNIST=_Images, CIFAR10=object)))
    options = f"exp2 -n {len(CLIENTS)} -f {ATTACKERS} --attack mimic --noniid --agg {rule} --bucketing {size}"
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        program = importlib.import_module("utils")
    train, seen = program.ParallelTrainer.train, SimpleNamespace(seconds=0.0)

    def timed(trainer: Any, epoch: int) -> None:
        started = time.process_time()
        train(trainer, epoch)
        seen.seconds, seen.attacker = seen.seconds + time.process_time() - started, trainer.workers[-1]

    with (
        mock.patch.object(sys, "argv", [*options.split(), "--seed", str(seed)]),
        mock.patch.object(program.ParallelTrainer, "train", timed),
        # On a CPU, scoring would move the generator that dropout uses. On the authors' GPU it did not.
        mock.patch.object(program.DistributedEvaluator, "evaluate"),
        mock.patch.object(program, "initialize_logger"),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        program.main(program.get_args(), None, EPOCHS, steps)
    model = torch.nn.utils.parameters_to_vector(seen.attacker.model.parameters())
    return model.detach().numpy(), seen.attacker.target_rank, seen.seconds
