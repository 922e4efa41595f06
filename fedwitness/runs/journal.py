"""How a run's processes tell the runner what happens: lines appended to the run's journal.

A file never makes a node wait for a slow terminal, and a run that was killed goes on from it.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwitness.fl_nodes import events

Event = dict[str, Any]

_START = b'{"kind": "'


def events_in(lines: Iterable[bytes]) -> Iterator[Event]:
    """A line that a full disk cut short is passed over."""
    for line in lines:
        if line.endswith(b"}\n"):
            with suppress(json.JSONDecodeError):
                yield json.loads(line)


def stored_events(journal: Path, kind: str) -> list[Event]:
    """The events of one kind, without parsing the others."""
    start = b'%s%s"' % (_START, kind.encode())
    with journal.open("rb") as file:
        return list(events_in(line for line in file if line.startswith(start)))


def first_foreign_line(journal: Path) -> int | None:
    """The number of the first line that is neither an event nor one that a full disk or a power cut left short."""
    with journal.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not (line.isascii() and _START.startswith(line.strip(b"\0\n")[: len(_START)])):
                return number
    return None


@dataclass(frozen=True)
class EventWriter:
    descriptor: int

    def __call__(self, kind: str | events.Event, /, **details: Any) -> None:
        if isinstance(kind, events.Event):
            kind, details = kind.kind, vars(kind)
        # It starts a line too, so that one that was cut short spoils no other.
        line = b"\n%s\n" % json.dumps({"kind": kind, **details}, default=repr).encode()
        if os.write(self.descriptor, line) < len(line):
            os.write(self.descriptor, line)  # It raises what stopped the first try.


class Journal:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self.write = EventWriter(self._descriptor)
        self._file = path.open("rb")

    def news(self) -> Iterator[Event]:
        """The events since the last call. If the caller is interrupted, the rest wait for the next."""
        return events_in(iter(self._whole_line, b""))

    def _whole_line(self) -> bytes:
        if (line := self._file.readline()).endswith(b"\n"):
            return line
        self._file.seek(-len(line), os.SEEK_CUR)
        return b""

    def close(self) -> None:
        self._file.close()
        os.close(self._descriptor)
