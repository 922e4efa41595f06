"""Reads the IDX files of MNIST and of the sets in its format."""

import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError

MAX_IDX_BYTES = 2**31


def find_idx(folder: Path, name: str) -> Path:
    """Find an IDX file: gzipped, unpacked, or named with a dot, as the archive's own member is."""
    plain = name.removesuffix(".gz")
    for candidate in name, plain, plain.replace("-idx", ".idx"):
        if (folder / candidate).is_file():
            return folder / candidate
    raise DataError("data.path", f"{folder} holds no {name}" if folder.is_dir() else f"there is no folder {folder}")


def read_idx(path: Path | zipfile.Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        with path.open("rb") as raw, gzip.open(raw) if path.suffix == ".gz" else raw as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(start := 4 + 4 * dimensions))
        if magic != 0x800 + dimensions:
            raise ValueError(f"it is not an IDX file of bytes in {dimensions} dimensions")
        size = math.prod(shape)
        if not 0 < size <= MAX_IDX_BYTES:
            raise ValueError(f"it declares {size} bytes; 1 to {MAX_IDX_BYTES} are allowed")
        with path.open("rb") as raw:
            data = _unpacked(raw, start + size + 1) if path.suffix == ".gz" else raw.read(start + size + 1)
        if len(data) != start + size:
            raise ValueError(f"it does not hold the {size} bytes that it declares")
    except (OSError, EOFError, ValueError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise DataError("data.path", f"cannot read {path}: {error}") from None
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _unpacked(raw: IO[bytes], most: int) -> bytes:
    """Decompress in a few long calls. `gzip` makes thousands, and each waits while another thread imports torch."""
    pieces, packed = [], raw.read(most + most // 100 + 2**20)
    while packed and most:
        member = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        pieces.append(member.decompress(packed, most))
        most -= len(pieces[-1])
        if most and not member.eof:
            raise EOFError("it is cut short")
        packed = member.unused_data.lstrip(b"\0")
    return b"".join(pieces)
