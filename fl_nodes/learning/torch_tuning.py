"""Finds the fastest way to run a PyTorch model that gives the same results, from a few passes and never by a clock."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .max_pooling import FastMaxPooling

# (so many samples from the start of one list, whether in training mode) -> the model's logits
Forward = Callable[[int, bool], torch.Tensor]

_GPU_BATCH = 1000
# The batches for scoring on a CPU. Small ones spend their time in Python, and on reading the weights again.
_CPU_BATCH, LARGEST_CPU_BATCH = 64, 512
# A layer's output for a batch should stay in the cache.
_CACHED_BYTES = 4 * 2**20
# Or, up to this, it may be as large as the largest weight, which each batch reads and packs anew.
_MOST_BYTES = 16 * 2**20
# Rounding moves a sample's logits by less than this share of their distance from another sample's.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Tuning:
    """How to run one model."""

    scoring_batch: int
    #: Whether it may draw random numbers in evaluation mode.
    draws_numbers: bool = True
    #: The modes in which `FastMaxPooling` helps, as values of `is_training`. It slows every other operation a little.
    pooled_modes: frozenset[bool] = frozenset()

    def pooling(self, is_training: bool) -> AbstractContextManager[Any]:
        """The context for a forward pass."""
        return FastMaxPooling() if is_training in self.pooled_modes else nullcontext()


def tune(forward: Forward, largest_weight: int, training_batch: int, device: str, uses_its_batch: bool) -> Tuning:
    """Try the model. `largest_weight` is in bytes, and `training_batch` is a size that the model can train on.

    `uses_its_batch` says that a layer goes by the batch's statistics in evaluation, which the first weights may hide.
    """
    if device != "cpu":
        return Tuning(_GPU_BATCH)
    before = torch.get_rng_state()
    with FastMaxPooling() as pooling, _LargestResult() as largest:
        pair = _tried(forward, 2, is_training=False)
    # Logits that ignore the sample, as after a last layer of zeros, would pass any comparison.
    if pair is None or torch.equal(*pair):
        return Tuning(_CPU_BATCH)
    draws_numbers = not torch.equal(before, torch.get_rng_state())

    size, room = LARGEST_CPU_BATCH, min(max(_CACHED_BYTES, largest_weight), _MOST_BYTES)
    while size > _CPU_BATCH and not 0 < size * largest.bytes / len(pair) <= room:
        size //= 2
    if size > _CPU_BATCH and (draws_numbers or uses_its_batch or not _ignores_its_batch(forward, pair, size)):
        size = _CPU_BATCH
    modes = {False: len(pair), True: training_batch} if pooling.was_needed else {}
    return Tuning(size, draws_numbers, frozenset(mode for mode in modes if _pools_alike(forward, modes[mode], mode)))


def _ignores_its_batch(forward: Forward, pair: torch.Tensor, size: int) -> bool:
    """Whether two samples get the same logits in a larger batch. They do not under a batch's own statistics."""
    logits = _tried(forward, size, is_training=False)
    return logits is not None and bool((logits[:2] - pair).abs().max() < _ROUNDING * (pair[0] - pair[1]).abs().max())


def _pools_alike(forward: Forward, size: int, is_training: bool) -> bool:
    """Whether `FastMaxPooling` is needed and changes no bit. Attention, for one, takes another path under any mode."""
    torch.default_generator.manual_seed(0)
    usual = _tried(forward, size, is_training)
    torch.default_generator.manual_seed(0)
    # A checkpoint would run its layers again outside the mode, and find other tensors than it saved.
    with torch.autograd.graph.disable_saved_tensors_hooks("it is a checkpoint"), FastMaxPooling() as pooling:
        fast = _tried(forward, size, is_training)
    return pooling.was_needed and usual is not None and fast is not None and torch.equal(usual, fast)


def _tried(forward: Forward, size: int, is_training: bool) -> torch.Tensor | None:
    """Return the logits, or None if the model cannot run in this way. It has run in the usual way already."""
    # What `torch.compile` made of a model must stay as it is. Only a process that may have used it pays for the import.
    may_be_compiled = "torch._dynamo" in sys.modules
    stance = torch.compiler.set_stance("fail_on_recompile") if may_be_compiled else nullcontext()
    try:
        with stance, torch.set_grad_enabled(is_training):
            return forward(size, is_training).detach()
    except Exception:
        return None


class _LargestResult(TorchFunctionMode):
    """While entered, notes the size of the largest tensor that an operation gives. It stays 0 for TorchScript."""

    bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # One of its argument's size is the input or a weight in another form, or has been counted.
        known = args[0].numel() if args and isinstance(args[0], torch.Tensor) else None
        for part in result if isinstance(result, tuple) else [result]:
            if isinstance(part, torch.Tensor) and part.numel() != known:
                self.bytes = max(self.bytes, part.numel() * part.element_size())
        return result
