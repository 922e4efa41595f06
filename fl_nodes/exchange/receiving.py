"""Checks a file against its digest as it arrives, and gathers it in memory."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from weakref import WeakValueDictionary

import numpy as np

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


class _Buffer(np.ndarray):
    """Bytes that several downloads fill. The first `filled` of them never change again."""

    filled: int
    lock: threading.Lock

    @classmethod
    def empty(cls, size: int) -> "_Buffer":
        buffer = cls(size, np.uint8)
        buffer.filled, buffer.lock = 0, threading.Lock()
        return buffer

    def write(self, start: int, piece: bytes | memoryview) -> bool:
        """Make sure that it has `piece` at `start`. Returns False if it has other bytes there."""
        view, end = self.data, start + len(piece)
        with self.lock:
            # Unlike ==, startswith compares with a view at the speed of memory.
            if self.filled > start and not bytes(piece).startswith(view[start : min(self.filled, end)]):
                return False
            if end > self.filled:
                view[self.filled : end] = memoryview(piece)[self.filled - start :]
                self.filled = end
        return True


# By a file's digest and size, for as long as a download or an array uses the buffer.
_buffers: WeakValueDictionary[tuple[str, int], _Buffer] = WeakValueDictionary()
_choosing = threading.Lock()


class MemoryFile:
    """A file that is received into memory. Once `receive` has returned, `content` is a read-only view of it.

    A process's downloads of one file share a buffer for as long as they bring the same bytes, so that its clients
    need the memory of one. Each download is verified by itself, and none waits for another.
    """

    content: memoryview

    def __init__(self, file: FileRef) -> None:
        self._file = file

    def receive(self, pieces: Iterator[bytes]) -> None:
        """Take in the file's `size` bytes. Raises `UnusableModel` if they have another digest."""
        key, end = (self._file.sha256, self._file.size), 0
        with _choosing:
            if (buffer := _buffers.get(key)) is None:
                buffer = _buffers[key] = _Buffer.empty(self._file.size)
        for piece in verified(pieces, self._file.sha256):
            if not buffer.write(end, piece):
                agreed, buffer = buffer.data[:end], _Buffer.empty(self._file.size)
                buffer.write(0, agreed)
                buffer.write(end, piece)
            end += len(piece)
        with _choosing:
            _buffers[key] = buffer
        self.content = buffer.data[:end].toreadonly()
