"""Checks a client's trained model against the task's tensors, so that it never publishes one that is excluded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..weights import Weights
from .engine import UnfitModel


def require_layout(trained: Weights, tensors: Sequence[Tensor]) -> None:
    """Raise `UnfitModel` unless names and shapes are the task's, and dtypes convert, as float64 does to float32."""
    if missing := [tensor.name for tensor in tensors if tensor.name not in trained]:
        raise UnfitModel(f"after training it has no tensor {missing[0]!r}, which the task's model has")
    if extra := trained.keys() - {tensor.name for tensor in tensors}:
        raise UnfitModel(f"after training it has a tensor {min(extra)!r}, which the task's model lacks")
    for tensor in tensors:
        name, values = tensor.name, trained[tensor.name]
        if values.shape != (shape := tuple(tensor.shape)):
            raise UnfitModel(
                f"after training, tensor {name!r} has the shape {values.shape}, and the task's has {shape}"
            )
        if not np.can_cast(values.dtype, tensor.dtype, "same_kind"):
            raise UnfitModel(f"after training, tensor {name!r} is {values.dtype}, and the task's is {tensor.dtype}")


def validated(trained: Weights, start: Weights, tensors: Sequence[Tensor]) -> Weights:
    """Return `trained` with its buffers in the task's dtypes. Raises `UnfitModel` if it breaks the task's terms."""
    require_layout(trained, tensors)
    trained = trained | {t.name: trained[t.name].astype(t.dtype, copy=False) for t in tensors if t.buffer}
    for tensor in tensors:
        name = tensor.name
        if tensor.frozen_sha256:
            require_unchanged(name, trained[name], start[name].astype(tensor.dtype, copy=False))
        if tensor.nonnegative and (trained[name] < 0).any() and not (start[name] < 0).any():
            raise UnfitModel(
                f"training made {name!r} negative. By its name it is a variance or a count; if not, rename it"
            )
    return trained


def require_unchanged(name: str, trained: NDArray[Any] | None, frozen: NDArray[Any]) -> None:
    """Raise `UnfitModel` unless a frozen tensor still has its values, in whatever dtype."""
    if trained is None or not have_same_bytes(trained.astype(frozen.dtype, copy=False), frozen):
        raise UnfitModel(
            f"training changed {name!r}, which the task pins as frozen. Make it a buffer: with register_buffer in"
            " PyTorch, as a non-trainable weight of a trainable layer in Keras, or in a learner's `buffers`"
        )


def have_same_bytes(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Compare two arrays as a digest would: 0.0 is not -0.0."""
    if one is other:
        return True
    return one.shape == other.shape and np.array_equal(np.ravel(one).view(np.uint8), np.ravel(other).view(np.uint8))
