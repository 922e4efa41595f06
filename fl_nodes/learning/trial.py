"""Takes a few training steps before a task starts, to show whether a model trains and what training changes."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..weights import Weights
from .engine import LARGEST_TRIAL_BATCH, Engine, Hyperparameters, UnfitModel, perturbed, spread
from .validation import have_same_bytes, require_layout


def run_trial(
    engine: Engine,
    tensors: Sequence[Tensor],
    samples: Samples,
    settings: Hyperparameters,
    client_sizes: Collection[int] | None,
) -> list[Tensor]:
    """Train on the largest and the smallest batch that will occur, and put the weights back.

    Returns `tensors`, corrected: one that the model itself changes is not frozen, and one that it makes negative is
    not `nonnegative`. If `client_sizes`, the numbers of the clients' samples, are unknown, a batch of one may occur.
    """
    base, rng, batch_size = engine.get_parameters(), np.random.default_rng(0), settings.batch_size
    largest = min(batch_size, LARGEST_TRIAL_BATCH, max(client_sizes or [len(samples)]))
    last_batches = {size: size % batch_size or batch_size for size in ([1] if client_sizes is None else client_sizes)}

    def train(start: Weights, size: int, steps: int) -> None:
        nonlocal tensors
        engine.set_parameters(start)
        engine.train(spread(samples, size), replace(settings, epochs=steps, steps=None), rng)
        require_layout(trained := engine.view_parameters(), tensors)
        tensors = [_corrected(tensor, base, trained) for tensor in tensors]

    train(base, largest, steps=2)  # A model that keeps a graph from step to step fails only in the second.
    engine.evaluate(spread(samples, 2))
    if (smallest := min(last_batches.values(), default=largest)) < largest:
        try:
            train(base, smallest, steps=1)
        except UnfitModel as error:
            held = next(size for size, last in last_batches.items() if last == smallest)
            who = (
                "A client's last batch may be one" if client_sizes is None else f"A client with {held} samples has one"
            )
            raise UnfitModel(f"{error}. {who}, at a batch size of {batch_size}") from error
    if any(tensor.frozen_sha256 for tensor in tensors):
        # A moving average of trained weights starts equal to them, and two steps may move it by less than rounding.
        with suppress(UnfitModel):  # The noise's fault, not the model's.
            train(perturbed(base, tensors, 0.1, rng), largest, steps=1)
    engine.set_parameters(base)
    return list(tensors)


def _corrected(tensor: Tensor, base: Weights, trained: Weights) -> Tensor:
    before, after = base[tensor.name], trained[tensor.name]
    if tensor.frozen_sha256 and not have_same_bytes(before, after):
        tensor = tensor.model_copy(update={"frozen_sha256": None})
    if tensor.nonnegative and ((before < 0).any() or (after < 0).any()):
        tensor = tensor.model_copy(update={"nonnegative": False})
    return tensor
