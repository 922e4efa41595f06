"""Holds what an algorithm sends beside a model to the tensors that it declared."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedwitness.chaincode.records import Payloads, Tensor

from ..weights import Weights, first_non_finite
from .base import Algorithm


def trained_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not tensor.buffer]


def declared_payloads(algorithm: Algorithm, tensors: Sequence[Tensor]) -> Payloads | None:
    """Return the payloads as a task declares them, or None for an algorithm that sends only models."""
    trained = trained_tensors(tensors)
    server, client = list(algorithm.server_payload(trained)), list(algorithm.client_payload(trained))
    return Payloads(server=server, client=client) if server or client else None


def as_payload(result: Mapping[str, Any], tensors: Sequence[Tensor], *, must_be_finite: bool = True) -> Weights:
    """Return `result` in the declared dtypes. Raises ValueError if it has other names or shapes."""
    if odd := result.keys() ^ {tensor.name for tensor in tensors}:
        raise ValueError(f"its payload's tensor {min(odd)!r} is missing, or was not declared")
    with np.errstate(over="ignore"):
        payload = {tensor.name: np.array(result[tensor.name], tensor.dtype) for tensor in tensors}
    for tensor in tensors:
        if (shape := list(payload[tensor.name].shape)) != tensor.shape:
            raise ValueError(f"its payload's tensor {tensor.name!r} has the shape {shape}, not {tensor.shape}")
    if must_be_finite and (name := first_non_finite(payload)):
        raise ValueError(f"its payload's tensor {name!r} holds NaN or infinity")
    return payload
