"""Checks a file against its digest as it arrives."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import FileRef

from ..weights import UnusableModel

# Takes in a file's pieces. Raises `UnusableModel` unless they are the file that is wanted.
Receive = Callable[[Iterator[bytes]], None]


def verified(pieces: Iterable[bytes], sha256: str) -> Iterator[bytes]:
    """Pass the pieces on. After the last, raise `UnusableModel` unless they have this digest."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
        yield piece
    if (found := digest.hexdigest()) != sha256:
        raise UnusableModel("wrong-digest", f"the bytes received hash to {found}, not {sha256}")


def receive_into(content: NDArray[np.uint8], file: FileRef, pieces: Iterable[bytes]) -> None:
    """Fill `content`, which has the file's size."""
    view, start = content.data, 0
    for piece in verified(pieces, file.sha256):
        view[start : (start := start + len(piece))] = piece
