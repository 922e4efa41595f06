"""Lays arrays out as a safetensors file, byte for byte as that library does, but without copying them."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Each dtype's code and its bytes for a value, in the order in which a file holds them.
_DTYPES = {
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
_RANKS = {dtype: rank for rank, dtype in enumerate(_DTYPES)}

# (a tensor's name, its dtype's name, its shape)
Entry = tuple[str, str, tuple[int, ...]]


class FileLayout(NamedTuple):
    header: bytes
    #: Where each tensor's bytes start, in the order of the file.
    starts: Mapping[str, int]
    size: int


def dtype_code(dtype: str) -> str:
    return _DTYPES[dtype][0]


@lru_cache(16)
def layout_of(entries: tuple[Entry, ...]) -> FileLayout:
    described: dict[str, Any] = {}
    end = 0
    for name, dtype, shape in sorted(entries, key=lambda entry: (_RANKS[entry[1]], entry[0])):
        code, itemsize = _DTYPES[dtype]
        offsets = end, (end := end + math.prod(shape) * itemsize)
        described[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    starts = {name: len(header) + entry["data_offsets"][0] for name, entry in described.items()}
    return FileLayout(header, starts, len(header) + end)


def file_pieces(arrays: Mapping[str, NDArray[Any]]) -> Iterator[memoryview]:
    """Yield the content of the file that holds these arrays. The pieces are views of them."""
    arrays = {name: np.asarray(values) for name, values in arrays.items()}
    layout = layout_of(tuple((name, _name_of(values.dtype), values.shape) for name, values in arrays.items()))
    yield memoryview(layout.header)
    for name in layout.starts:
        values = arrays[name]
        yield bytes_of(values.byteswap() if values.dtype.byteorder == ">" else values)


def bytes_of(values: NDArray[Any]) -> memoryview:
    """Return an array's bytes in C order. They are a view, if the array has that order."""
    return np.ravel(values).view(np.uint8).data


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time.
