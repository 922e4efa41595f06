"""Models as named arrays: their dtypes and sizes, and converting them to updates and vectors."""

import hashlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedwitness.chaincode.records import FileFault, Tensor, TransferFault

from .file_format import bytes_of, dtype_code

Weights = dict[str, NDArray[Any]]

SAFETENSORS_DTYPES = {name: dtype_code(name) for name in get_args(Tensor.model_fields["dtype"].annotation)}

# So many values at a time stay in the processor's cache, and need no array as large as the model.
_BLOCK = 2**16
WHOLE = slice(None)


class UnusableModel(Exception):
    """A model did not arrive, or must not be used. `reason` goes on the ledger."""

    def __init__(self, reason: FileFault | TransferFault, message: str) -> None:
        super().__init__(message)
        self.reason = reason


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


def digest_of_pieces(pieces: Iterable[memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def values_digest(values: NDArray[Any]) -> str:
    """Return the SHA-256 of a tensor's bytes, as a model file holds them."""
    return digest_of_pieces([bytes_of(values)])


def first_non_finite(weights: Weights) -> str | None:
    """Return the name of the first tensor that holds NaN or infinity, if any does."""
    return next((name for name, values in weights.items() if not is_finite(values)), None)


def is_finite(values: NDArray[Any]) -> bool:
    return all(np.isfinite(block).all() for block in in_blocks(values))


def blocks(size: int, step: int = _BLOCK) -> Iterator[slice]:
    """Divide so many values into slices."""
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def in_blocks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat = np.ravel(values)
    return (flat[block] for block in blocks(flat.size))


def byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * numpy_dtype(tensor.dtype).itemsize


def size_limit(tensors: Sequence[Tensor]) -> int:
    """Return the bytes that a file of these tensors needs, with generous room for its header."""
    return sum(map(byte_size, tensors)) + 2**16 + 1024 * len(tensors)


def update_of(trained: Weights, base: Weights, tensors: Sequence[Tensor]) -> Weights:
    """Return local minus global. Buffers are left out, so nothing that scales an update can touch them."""
    with np.errstate(all="ignore"):
        return {t.name: np.asarray(_widened(trained[t.name]) - _widened(base[t.name])) for t in tensors if not t.buffer}


def with_update(
    base: Weights, update: Weights, trained: Weights, tensors: Sequence[Tensor], *, overwrite: bool = False
) -> Weights:
    """Add an update to `base`, with the buffers of `trained`. An entry that does not fit the model is kept as is.

    With `overwrite`, the result may take the memory of `update`.
    """
    model = {tensor.name: trained[tensor.name] for tensor in tensors if tensor.buffer}
    with np.errstate(all="ignore"):
        for name, delta in update.items():
            if name in base and delta.shape == base[name].shape:
                start = _widened(base[name])
                total = np.add(start, delta, out=delta if overwrite and delta.dtype == start.dtype else None)
                model[name] = np.asarray(total, dtype=base[name].dtype)
            else:
                model[name] = delta
    return model


def vector_size(tensors: Sequence[Tensor]) -> int:
    """Return the number of trained values."""
    return sum(math.prod(tensor.shape) for tensor in tensors if not tensor.buffer)


def vector_dtype(tensors: Sequence[Tensor]) -> np.dtype[Any]:
    """Return the dtype that holds all trained values: float32 at least."""
    return np.result_type(np.float32, *map(update_dtype, {tensor.dtype for tensor in tensors if not tensor.buffer}))


def flatten(weights: Weights, tensors: Sequence[Tensor], part: slice = WHOLE) -> NDArray[Any]:
    """Return the trained tensors as one vector in the task's order, or a `part` of that vector."""
    pieces = (
        [np.ravel(weights[t.name]) for t in tensors if not t.buffer]
        if part == WHOLE
        else [np.ravel(weights[tensor.name])[within] for tensor, within, _ in overlaps(tensors, part)]
    )
    return np.concatenate(pieces, dtype=vector_dtype(tensors))


def empty_model(tensors: Sequence[Tensor]) -> Weights:
    """Return the trained tensors, for `set_part` to fill."""
    return {tensor.name: np.empty(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in tensors if not tensor.buffer}


def set_part(model: Weights, tensors: Sequence[Tensor], start: int, values: NDArray[Any]) -> None:
    """Store the values of the trained vector from `start` on in an `empty_model`, as `unflatten` converts them."""
    for tensor, within, place in overlaps(tensors, slice(start, start + len(values))):
        model[tensor.name].reshape(-1)[within] = _rounded(values[place], tensor)


def unflatten(vector: NDArray[Any], tensors: Sequence[Tensor], *, buffers: bool = False) -> Weights:
    """Split a vector into the trained tensors, or into the buffers, in their own dtypes. Integers are rounded."""
    return {
        tensor.name: _rounded(values, tensor).astype(numpy_dtype(tensor.dtype))
        for tensor, values in _split(vector, [tensor for tensor in tensors if tensor.buffer == buffers])
    }


def unflatten_update(vector: NDArray[Any], tensors: Sequence[Tensor]) -> Weights:
    """Split a vector into an update of the trained tensors. Unlike `unflatten`, it rounds nothing to bfloat16."""
    return {
        tensor.name: values.astype(update_dtype(tensor.dtype))
        for tensor, values in _split(vector, [tensor for tensor in tensors if not tensor.buffer])
    }


def overlaps(tensors: Sequence[Tensor], part: slice) -> Iterator[tuple[Tensor, slice, slice]]:
    """Yield each trained tensor that has values in a part of the vector, with their place in it and in the part."""
    (first, last, _), end = part.indices(sys.maxsize), 0
    for tensor in tensors:
        if not tensor.buffer:
            start, end = end, end + math.prod(tensor.shape)
            if (low := max(start, first)) < (high := min(end, last)):
                yield tensor, slice(low - start, high - start), slice(low - first, high - first)


def _split(vector: NDArray[Any], tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, NDArray[Any]]]:
    start = 0
    for tensor in tensors:
        yield tensor, vector[start : (start := start + math.prod(tensor.shape))].reshape(tensor.shape)


def _rounded(values: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    return np.asarray(values if is_float(tensor.dtype) else np.rint(values))


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(update_dtype(values.dtype), copy=False)
