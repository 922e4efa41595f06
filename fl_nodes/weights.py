"""Models as named arrays: reading and checking their files, and converting them to updates and vectors."""

import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from io import FileIO
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, deserialize, safe_open

from fedwitness.chaincode.records import FileFault, Tensor, TransferFault

from .file_format import bytes_of, dtype_code, file_pieces, layout_of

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


class ModelFile:
    """A model's file, read a part at a time. Creating one checks its names, shapes and dtypes, but reads no values.

    Raises `UnusableModel`.
    """

    def __init__(self, path: Path, tensors: Sequence[Tensor]) -> None:
        self._path = path
        self.tensors = tensors
        try:
            with safe_open(path, framework="numpy") as file:
                stored = {name: file.get_slice(name) for name in file.offset_keys()}
                _require_layout({name: (s.get_shape(), s.get_dtype()) for name, s in stored.items()}, tensors)
        except SafetensorError:
            raise _unreadable() from None
        # safetensors has checked that the tensors fill the file to its end, without a gap.
        sizes, start = {tensor.name: _bytes_in(tensor) for tensor in tensors}, os.stat(path).st_size
        self._starts = {name: (start := start - sizes[name]) for name in reversed(stored)}

    def checked(self) -> "ModelFile":
        """Return it, once its values have passed the checks of `load_weights`."""
        with FileIO(self._path) as file:

            def blocks_of(tensor: Tensor) -> Iterator[NDArray[Any]]:
                for block in blocks(math.prod(tensor.shape)):
                    yield self._fill(np.empty(block.stop - block.start, tensor.dtype), file, tensor, block.start)

            _require_values(blocks_of, self.tensors)
        return self

    def weights(self) -> Weights:
        return self._read(self.tensors)

    def buffers(self) -> Weights:
        return self._read([tensor for tensor in self.tensors if tensor.buffer])

    def vector(self, part: slice = WHOLE) -> NDArray[Any]:
        """Return what `flatten` gives of it."""
        vector = np.empty(len(range(vector_size(self.tensors))[part]), vector_dtype(self.tensors))
        with FileIO(self._path) as file:
            for tensor, within, place in _overlaps(self.tensors, part):
                if vector.dtype == tensor.dtype:
                    self._fill(vector[place], file, tensor, within.start)
                else:
                    values = np.empty(within.stop - within.start, tensor.dtype)
                    vector[place] = self._fill(values, file, tensor, within.start)
        return vector

    def _read(self, tensors: Sequence[Tensor]) -> Weights:
        with FileIO(self._path) as file:
            return {t.name: self._fill(np.empty(t.shape, t.dtype), file, t, 0) for t in tensors}

    def _fill(self, values: NDArray[Any], file: FileIO, tensor: Tensor, first: int) -> NDArray[Any]:
        """Read a tensor's values from the `first` on."""
        rest, start = bytes_of(values), self._starts[tensor.name] + first * values.itemsize
        while rest:
            if not (count := os.preadv(file.fileno(), [rest[: 2**30]], start)):
                raise UnusableModel("unreadable", "the file was cut short while it was in use")
            rest, start = rest[count:], start + count
        return values


def load_weights(path: Path, tensors: Sequence[Tensor]) -> Weights:
    """Read a model file, or raise `UnusableModel`. Names, shapes and dtypes are checked before any data is read."""
    return _with_checked_values(ModelFile(path, tensors).weights(), tensors)


def view_weights(content: memoryview, tensors: Sequence[Tensor]) -> Weights:
    """Like `load_weights`, for a file in memory. If it is laid out as a node stores it, the arrays are views of it."""
    usual = layout_of(tuple((tensor.name, tensor.dtype, tuple(tensor.shape)) for tensor in tensors))
    # The format reserves that name, so no file holds such a tensor.
    if (
        len(content) == usual.size
        and content[: len(usual.header)] == usual.header
        and "__metadata__" not in usual.starts
    ):
        data = {name: content[start:] for name, start in usual.starts.items()}
    else:
        try:
            stored = dict(deserialize(bytes(content)))  # type: ignore[no-untyped-call]
        except SafetensorError:
            raise _unreadable() from None
        _require_layout({name: (entry["shape"], entry["dtype"]) for name, entry in stored.items()}, tensors)
        data = {name: entry["data"] for name, entry in stored.items()}
    weights = {
        t.name: np.frombuffer(data[t.name], numpy_dtype(t.dtype), math.prod(t.shape)).reshape(t.shape) for t in tensors
    }
    return _with_checked_values(weights, tensors)


def _unreadable() -> UnusableModel:
    return UnusableModel("unreadable", "the file is not in the safetensors format")


def _require_layout(stored: Mapping[str, tuple[list[int], str]], tensors: Sequence[Tensor]) -> None:
    """Raise `UnusableModel` unless a file's names, with their shapes and dtypes, are those of `tensors`."""
    if odd := stored.keys() ^ {tensor.name for tensor in tensors}:
        raise UnusableModel("wrong-shape", f"tensor {min(odd)[:80]!r} is missing or is one too many")
    for tensor in tensors:
        shape, dtype = stored[tensor.name]
        if shape != tensor.shape:
            raise UnusableModel("wrong-shape", f"{tensor.name!r} has shape {shape[:8]}, not {tensor.shape}")
        if dtype != SAFETENSORS_DTYPES[tensor.dtype]:
            raise UnusableModel("wrong-dtype", f"{tensor.name!r} is {dtype}, not {tensor.dtype}")


def _with_checked_values(weights: Weights, tensors: Sequence[Tensor]) -> Weights:
    _require_values(lambda tensor: _in_blocks(weights[tensor.name]), tensors)
    return weights


def _require_values(blocks_of: Callable[[Tensor], Iterable[NDArray[Any]]], tensors: Sequence[Tensor]) -> None:
    """Raise `UnusableModel` unless the values are ones that the task allows."""
    for tensor in tensors:
        if not all(np.isfinite(block).all() for block in blocks_of(tensor)):
            raise UnusableModel("non-finite", f"{tensor.name!r} holds NaN or infinity")
    for tensor in tensors:
        if tensor.frozen_sha256 and digest_of(map(bytes_of, blocks_of(tensor))) != tensor.frozen_sha256:
            raise UnusableModel("frozen-changed", f"{tensor.name!r} is frozen, and has other values than the task's")
        if tensor.nonnegative and any((block < 0).any() for block in blocks_of(tensor)):
            raise UnusableModel("out-of-range", f"{tensor.name!r} is a variance or a count, and is negative")


def weights_from_bytes(content: bytes) -> Weights:
    """Parse a model file without checking it against a task. Unlike safetensors' own `load`, it reads bfloat16."""
    dtypes = {stored: name for name, stored in SAFETENSORS_DTYPES.items()}
    return {
        name: np.frombuffer(entry["data"], numpy_dtype(dtypes[entry["dtype"]])).reshape(entry["shape"])
        for name, entry in deserialize(content)  # type: ignore[no-untyped-call]
    }


def weights_to_bytes(weights: Weights) -> bytes:
    """Return the content of the file that a node would store these weights in."""
    return b"".join(file_pieces(weights))


def digest_of_weights(weights: Weights) -> str:
    """Return the digest that a file of these weights has."""
    return digest_of(file_pieces(weights))


def digest_of(pieces: Iterable[memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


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
    return digest_of([bytes_of(values)])


def first_non_finite(weights: Weights) -> str | None:
    """Return the name of the first tensor that holds NaN or infinity, if any does."""
    return next((name for name, values in weights.items() if not is_finite(values)), None)


def is_finite(values: NDArray[Any]) -> bool:
    return all(np.isfinite(block).all() for block in _in_blocks(values))


def blocks(size: int, step: int = _BLOCK) -> Iterator[slice]:
    """Divide so many values into slices."""
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def size_limit(tensors: Sequence[Tensor]) -> int:
    """Return the bytes that a file of these tensors needs, with generous room for its header."""
    return sum(map(_bytes_in, tensors)) + 2**16 + 1024 * len(tensors)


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
        else [np.ravel(weights[tensor.name])[within] for tensor, within, _ in _overlaps(tensors, part)]
    )
    return np.concatenate(pieces, dtype=vector_dtype(tensors))


def empty_model(tensors: Sequence[Tensor]) -> Weights:
    """Return the trained tensors, for `set_part` to fill."""
    return {tensor.name: np.empty(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in tensors if not tensor.buffer}


def set_part(model: Weights, tensors: Sequence[Tensor], start: int, values: NDArray[Any]) -> None:
    """Store the values of the trained vector from `start` on in an `empty_model`, as `unflatten` converts them."""
    for tensor, within, place in _overlaps(tensors, slice(start, start + len(values))):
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


def _split(vector: NDArray[Any], tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, NDArray[Any]]]:
    start = 0
    for tensor in tensors:
        yield tensor, vector[start : (start := start + math.prod(tensor.shape))].reshape(tensor.shape)


def _overlaps(tensors: Sequence[Tensor], part: slice) -> Iterator[tuple[Tensor, slice, slice]]:
    """Yield each trained tensor that has values in a part of the vector, with their place in it and in the part."""
    (first, last, _), end = part.indices(sys.maxsize), 0
    for tensor in tensors:
        if not tensor.buffer:
            start, end = end, end + math.prod(tensor.shape)
            if (low := max(start, first)) < (high := min(end, last)):
                yield tensor, slice(low - start, high - start), slice(low - first, high - first)


def _in_blocks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat = np.ravel(values)
    return (flat[block] for block in blocks(flat.size))


def _bytes_in(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * numpy_dtype(tensor.dtype).itemsize


def _rounded(values: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    return np.asarray(values if is_float(tensor.dtype) else np.rint(values))


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(update_dtype(values.dtype), copy=False)
