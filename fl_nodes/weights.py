"""A model as named arrays, and the checks that a file from another node must pass."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fedwitness.chaincode.records import FileFault, Tensor, TransferFault

Weights = dict[str, NDArray[Any]]

SAFETENSORS_DTYPES = {
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "bool": "BOOL",
}


class UnusableModel(Exception):
    """A model did not arrive, or must not be used. `reason` goes on the ledger."""

    def __init__(self, reason: FileFault | TransferFault, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def load_weights(path: Path, tensors: Sequence[Tensor]) -> Weights:
    """Names, shapes and dtypes are checked before any data is read."""
    try:
        with safe_open(path, framework="numpy") as file:
            if odd := set(file.keys()) ^ {tensor.name for tensor in tensors}:
                raise UnusableModel("wrong-shape", f"tensor {min(odd)[:80]!r} is missing or is one too many")
            for tensor in tensors:
                stored = file.get_slice(tensor.name)
                if (shape := stored.get_shape()) != tensor.shape:
                    raise UnusableModel("wrong-shape", f"{tensor.name!r} has shape {shape[:8]}, not {tensor.shape}")
                if (dtype := stored.get_dtype()) != SAFETENSORS_DTYPES[tensor.dtype]:
                    raise UnusableModel("wrong-dtype", f"{tensor.name!r} is {dtype}, not {tensor.dtype}")
            weights = {tensor.name: file.get_tensor(tensor.name) for tensor in tensors}
    except SafetensorError:
        raise UnusableModel("unreadable", "the file is not in the safetensors format") from None
    if name := first_non_finite(weights):
        raise UnusableModel("non-finite", f"{name!r} holds NaN or infinity")
    for tensor in tensors:
        if tensor.frozen_sha256 and values_digest(weights[tensor.name]) != tensor.frozen_sha256:
            raise UnusableModel("frozen-changed", f"{tensor.name!r} is frozen, and has other values than the task's")
        if tensor.nonnegative and (weights[tensor.name] < 0).any():
            raise UnusableModel("out-of-range", f"{tensor.name!r} is a variance or a count, and is negative")
    return weights


def values_digest(values: NDArray[Any]) -> str:
    """SHA-256 of a tensor's bytes, as a model file holds them."""
    return hashlib.sha256(np.ravel(values).view(np.uint8).data).hexdigest()


def first_non_finite(weights: Weights) -> str | None:
    return next((name for name, values in weights.items() if not np.isfinite(values).all()), None)


def size_limit(tensors: Sequence[Tensor]) -> int:
    """The bytes that a file of these tensors needs, with generous room for its header."""
    data = sum(math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize for tensor in tensors)
    return data + 2**16 + 1024 * len(tensors)


def update_of(trained: Weights, base: Weights, tensors: Sequence[Tensor]) -> Weights:
    """Local minus global. Buffers are left out, so nothing that scales an update can touch them."""
    with np.errstate(all="ignore"):
        return {t.name: np.asarray(trained[t.name] - base[t.name]) for t in tensors if not t.buffer}


def with_update(base: Weights, update: Weights, trained: Weights, tensors: Sequence[Tensor]) -> Weights:
    """The inverse of `update_of`. An entry that does not fit the model is sent as it is, never broadcast."""
    model = {tensor.name: trained[tensor.name] for tensor in tensors if tensor.buffer}
    with np.errstate(all="ignore"):
        for name, delta in update.items():
            fits = name in base and delta.shape == base[name].shape
            model[name] = np.asarray(base[name] + delta, dtype=base[name].dtype) if fits else delta
    return model


def flatten(weights: Weights, tensors: Sequence[Tensor]) -> NDArray[Any]:
    """The trained tensors as one vector, in the task's order and in float32 at least."""
    trained = [tensor for tensor in tensors if not tensor.buffer]
    dtype = np.result_type(np.float32, *{tensor.dtype for tensor in trained})
    return np.concatenate([np.ravel(weights[tensor.name]) for tensor in trained], dtype=dtype)


def unflatten(vector: NDArray[Any], tensors: Sequence[Tensor], *, buffers: bool = False) -> Weights:
    """The inverse of `flatten`, or the same for the buffers. Integers are rounded."""
    weights, start = {}, 0
    for tensor in (tensor for tensor in tensors if tensor.buffer == buffers):
        values = vector[start : (start := start + math.prod(tensor.shape))]
        values = values if tensor.dtype.startswith("float") else np.rint(values)
        weights[tensor.name] = values.astype(tensor.dtype).reshape(tensor.shape)
    return weights
