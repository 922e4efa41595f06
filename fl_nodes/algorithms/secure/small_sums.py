"""Sums a few whole numbers over several silos, so that only the totals can be read.

Each pair of silos shares a mask, which one adds and the other subtracts. With no escrow, every silo must answer.
A `purpose` must serve for one vector and one set of silos only: two uses would give away their difference.
"""

import base64
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from .primitives import PIECE_BYTES, Stream, derive


def masked(
    values: Sequence[int],
    width: int,
    own: str,
    everyone: Collection[str],
    agree: Callable[[str], bytes],
    *purpose: str | int,
) -> str:
    """Return `values` as base64, masked for a sum among the holders of the public keys `everyone`, `own` included.

    Each value takes `width` bytes. `agree` gives the secret that this silo shares with a key. Raises ValueError if a
    value is so large that the total could wrap round.
    """
    if own not in everyone or len(set(everyone)) < max(2, len(everyone)):
        raise ValueError("a sum needs this silo's key, and at least one other, each once")
    if any(abs(value) * len(everyone) >= 2 ** (8 * width - 1) for value in values):
        raise ValueError(f"a value is too large for a sum of {width} bytes")
    words = list(values)
    for other in (key for key in everyone if key != own):
        sign, seed = 1 if own < other else -1, derive(agree(other), "small sum", *purpose, *sorted(everyone))
        mask = _split(_stream_bytes(seed, len(words) * width), width)
        words = [word + sign * part for word, part in zip(words, mask, strict=True)]
    return base64.b64encode(b"".join((word % 256**width).to_bytes(width) for word in words)).decode("ascii")


def total(vectors: Iterable[str], width: int, length: int) -> list[int]:
    """Return the sum of all the silos' masked vectors. Raises ValueError unless each holds `length` values."""
    sums = [0] * length
    for vector in vectors:
        if len(raw := base64.b64decode(vector, validate=True)) != length * width:
            raise ValueError(f"a masked vector has {len(raw)} bytes, and not {length * width}")
        sums = [so_far + word for so_far, word in zip(sums, _split(raw, width), strict=True)]
    half = 256**width // 2
    return [(value + half) % (2 * half) - half for value in sums]


def _split(raw: bytes, width: int) -> list[int]:
    return [int.from_bytes(raw[start : start + width]) for start in range(0, len(raw), width)]


def _stream_bytes(seed: bytes, size: int) -> bytes:
    stream, buffer = Stream(seed, "mask"), np.empty(size, np.uint8)
    for start in range(0, size, PIECE_BYTES):
        stream.fill(buffer[start : start + PIECE_BYTES])
    return buffer.tobytes()
