"""Combines the tensors that change in training but are not trained, such as BatchNorm's statistics."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..weights import Weights, unflatten
from .base import Vector
from .geometry import combine

Loaders = Sequence[Callable[[], Weights]]


def mean_buffers(tensors: Sequence[Tensor], models: Loaders, weights: Vector) -> Weights:
    if not (buffers := _changing(tensors)):
        return {}
    return unflatten(combine(_rows(buffers, models), weights) / weights.sum(), buffers, buffers=True)


def median_buffers(tensors: Sequence[Tensor], models: Loaders) -> Weights:
    """Return each coordinate's median, which lies between two honest values as long as most models are honest."""
    if not (buffers := _changing(tensors)):
        return {}
    return unflatten(np.median(list(_rows(buffers, models)), axis=0, overwrite_input=True), buffers, buffers=True)


def _changing(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.buffer and not tensor.frozen_sha256]


def _rows(buffers: list[Tensor], models: Loaders) -> Iterator[Vector]:
    for load in models:
        model = load()
        yield np.concatenate([np.ravel(model[tensor.name]) for tensor in buffers], dtype=np.float64)
