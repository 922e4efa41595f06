"""Models as named arrays: reading and checking their files, and converting them to updates and vectors."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.numpy import save

from fedwitness.chaincode.records import FileFault, Tensor, TransferFault

Weights = dict[str, NDArray[Any]]

SAFETENSORS_DTYPES = {
    "bfloat16": "BF16",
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
    """Read a model file, or raise `UnusableModel`. Names, shapes and dtypes are checked before any data is read."""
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
                numpy_dtype(tensor.dtype)  # safetensors asks NumPy for it by name.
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


def weights_from_bytes(content: bytes) -> Weights:
    """Parse a model file without checking it against a task. Unlike safetensors' own `load`, it reads bfloat16."""
    dtypes = {stored: name for name, stored in SAFETENSORS_DTYPES.items()}
    return {
        name: np.frombuffer(entry["data"], numpy_dtype(dtypes[entry["dtype"]])).reshape(entry["shape"])
        for name, entry in deserialize(content)  # type: ignore[no-untyped-call]
    }


def weights_to_bytes(weights: Weights) -> bytes:
    """Return the content of the file that a node would store these weights in."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    return save({name: np.asarray(values, order="C") for name, values in weights.items()})


def numpy_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return `np.dtype(dtype)`, also for the name "bfloat16", which NumPy knows from then on."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        import_module("ml_dtypes")  # Only now, since it takes most of a second.
    return np.dtype(dtype)


def is_bfloat16(dtype: DTypeLike) -> bool:
    # A dtype's `name` is slow, and only bfloat16 among a model's dtypes is of kind V.
    return dtype == "bfloat16" if isinstance(dtype, str) else np.dtype(dtype).kind == "V" and str(dtype) == "bfloat16"


def is_float(dtype: DTypeLike) -> bool:
    """Whether a dtype, or its name, is a floating-point one. NumPy does not count bfloat16 as one."""
    return is_bfloat16(dtype) or np.dtype(dtype).kind == "f"


def precision_of(dtype: DTypeLike) -> float:
    """Return the gap between 1 and the next larger number of a dtype, or 0 for integers."""
    if is_bfloat16(dtype):
        return 2.0**-7
    return float(np.finfo(np.dtype(dtype).name).eps) if is_float(dtype) else 0.0


def update_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype of a tensor's update: its own, but float32 for bfloat16, which keeps only 8 bits."""
    return np.dtype(np.float32 if is_bfloat16(dtype) else dtype)


def with_tied(weights: Weights, tied: Mapping[str, str]) -> Weights:
    """Add the further names of tied tensors. `tied` maps each to a name in `weights`."""
    return weights | {name: weights[first] for name, first in tied.items()}


def values_digest(values: NDArray[Any]) -> str:
    """Return the SHA-256 of a tensor's bytes, as a model file holds them."""
    return hashlib.sha256(np.ravel(values).view(np.uint8).data).hexdigest()


def first_non_finite(weights: Weights) -> str | None:
    """Return the name of the first tensor that holds NaN or infinity, if any does."""
    return next((name for name, values in weights.items() if not np.isfinite(values).all()), None)


def size_limit(tensors: Sequence[Tensor]) -> int:
    """Return the bytes that a file of these tensors needs, with generous room for its header."""
    data = sum(math.prod(tensor.shape) * numpy_dtype(tensor.dtype).itemsize for tensor in tensors)
    return data + 2**16 + 1024 * len(tensors)


def update_of(trained: Weights, base: Weights, tensors: Sequence[Tensor]) -> Weights:
    """Return local minus global. Buffers are left out, so nothing that scales an update can touch them."""
    with np.errstate(all="ignore"):
        return {t.name: np.asarray(_widened(trained[t.name]) - _widened(base[t.name])) for t in tensors if not t.buffer}


def with_update(base: Weights, update: Weights, trained: Weights, tensors: Sequence[Tensor]) -> Weights:
    """Add an update to `base`, with the buffers of `trained`. An entry that does not fit the model is kept as is."""
    model = {tensor.name: trained[tensor.name] for tensor in tensors if tensor.buffer}
    with np.errstate(all="ignore"):
        for name, delta in update.items():
            fits = name in base and delta.shape == base[name].shape
            model[name] = np.asarray(_widened(base[name]) + delta, dtype=base[name].dtype) if fits else delta
    return model


def flatten(weights: Weights, tensors: Sequence[Tensor]) -> NDArray[Any]:
    """Return the trained tensors as one vector, in the task's order and in float32 at least."""
    trained = [tensor for tensor in tensors if not tensor.buffer]
    dtype = np.result_type(np.float32, *{update_dtype(tensor.dtype) for tensor in trained})
    return np.concatenate([np.ravel(weights[tensor.name]) for tensor in trained], dtype=dtype)


def unflatten(vector: NDArray[Any], tensors: Sequence[Tensor], *, buffers: bool = False) -> Weights:
    """Split a vector into the trained tensors, or into the buffers, in their own dtypes. Integers are rounded."""
    return {
        tensor.name: np.asarray(values if is_float(tensor.dtype) else np.rint(values)).astype(numpy_dtype(tensor.dtype))
        for tensor, values in _split(vector, [tensor for tensor in tensors if tensor.buffer == buffers])
    }


def unflatten_update(vector: NDArray[Any], tensors: Sequence[Tensor]) -> Weights:
    """Split a vector into an update of the trained tensors. Unlike `unflatten`, it rounds nothing to bfloat16."""
    return {
        tensor.name: values.astype(update_dtype(tensor.dtype))
        for tensor, values in _split(vector, [tensor for tensor in tensors if not tensor.buffer])
    }


def _split(vector: NDArray[Any], tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, NDArray[Any]]]:
    start = 0
    for tensor in tensors:
        yield tensor, vector[start : (start := start + math.prod(tensor.shape))].reshape(tensor.shape)


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(update_dtype(values.dtype), copy=False)
