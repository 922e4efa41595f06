"""Tags: eight random projections of a vector, modulo 2⁶⁴. The tags of vectors add up to the tag of their sum.

The projections follow from the digests of the vectors and of the claimed sum, so nobody can fit a false sum to them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import SumRequest, digest_of

from .primitives import PIECE_BYTES, Stream

_PROJECTIONS = 8


def challenge(roster_tx_id: str | None, clients: Sequence[str], inputs_sha256: str, sum_sha256: str) -> bytes:
    """Return the seed of a sum's projections."""
    return bytes.fromhex(digest_of([roster_tx_id, list(clients), inputs_sha256, sum_sha256]))


def challenge_of(request: SumRequest) -> bytes:
    return challenge(request.previous_tx_id, request.clients, request.inputs_sha256, request.sha256)


def tag_of(vector: NDArray[Any], seed: bytes) -> str:
    """Return the tag of a masked vector (uint32) or of a sum (uint64)."""
    stream, size = Stream(seed, "tag"), PIECE_BYTES // 8
    buffer, tag = np.empty(_PROJECTIONS * PIECE_BYTES, np.uint8), np.zeros(_PROJECTIONS, "<u8")
    for start in range(0, len(vector), size):
        piece = vector[start : start + size].astype(np.uint64, copy=False)
        stream.fill(raw := buffer[: _PROJECTIONS * piece.nbytes])
        tag += np.einsum("ij,j->i", raw.view("<u8").reshape(_PROJECTIONS, -1), piece)
    return tag.tobytes().hex()


def add_tags(tags: Iterable[str]) -> str:
    rows = np.frombuffer(bytes.fromhex("".join(tags)), "<u8").reshape(-1, _PROJECTIONS)
    return str(rows.sum(axis=0, dtype="<u8").tobytes().hex())


def is_in_range(total: NDArray[np.uint64], count: int) -> bool:
    """Whether this could be the sum of `count` vectors. Without this bound, a matching tag would show nothing."""
    return int(total.max(initial=0)) < count << 32
