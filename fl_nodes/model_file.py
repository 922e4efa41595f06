"""Reads a model's file, from the disk or from memory, and checks it against the task's tensors."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize, safe_open

from fedwitness.chaincode.records import Tensor

from .file_format import bytes_of, file_pieces, layout_of
from .weights import (
    SAFETENSORS_DTYPES,
    WHOLE,
    UnusableModel,
    Weights,
    blocks,
    byte_size,
    digest_of_pieces,
    in_blocks,
    numpy_dtype,
    overlaps,
    vector_dtype,
    vector_size,
)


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
        sizes, start = {tensor.name: byte_size(tensor) for tensor in tensors}, os.stat(path).st_size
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
            for tensor, within, place in overlaps(self.tensors, part):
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
    is_usual = len(content) == usual.size and content[: len(usual.header)] == usual.header
    if is_usual and "__metadata__" not in usual.starts:  # The format reserves that name, so no tensor can have it.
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
    _require_values(lambda tensor: in_blocks(weights[tensor.name]), tensors)
    return weights


def _require_values(blocks_of: Callable[[Tensor], Iterable[NDArray[Any]]], tensors: Sequence[Tensor]) -> None:
    """Raise `UnusableModel` unless the values are ones that the task allows."""
    for tensor in tensors:
        if not all(np.isfinite(block).all() for block in blocks_of(tensor)):
            raise UnusableModel("non-finite", f"{tensor.name!r} holds NaN or infinity")
    for tensor in tensors:
        if tensor.frozen_sha256 and digest_of_pieces(map(bytes_of, blocks_of(tensor))) != tensor.frozen_sha256:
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
    return digest_of_pieces(file_pieces(weights))
