"""How a run's processes tell the runner what happens: lines appended to one unnamed file.

A file, unlike a pipe, never makes a node wait for a slow terminal.
"""

import fcntl
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Event = dict[str, Any]


@dataclass(frozen=True)
class EventWriter:
    descriptor: int

    def __call__(self, kind: str, /, **details: Any) -> None:
        os.write(self.descriptor, json.dumps({"kind": kind, **details}, default=repr).encode() + b"\n")


class EventLog:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor = self._file.fileno()
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._offset = 0
        self._unfinished = b""
        self._lines: deque[bytes] = deque()

    def news(self) -> Iterator[Event]:
        """The events since the last call. If the caller is interrupted, the rest wait for the next."""
        while more := os.pread(self.descriptor, 2**20, self._offset):
            self._offset += len(more)
            *lines, self._unfinished = (self._unfinished + more).split(b"\n")
            self._lines.extend(lines)
        while self._lines:
            yield json.loads(self._lines.popleft())

    def close(self) -> None:
        self._file.close()
