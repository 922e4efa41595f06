"""Writes and reads a run's journal: a file of events, one JSON line each, to which all its processes append.

With a file, no node waits for a slow terminal, and a run that was killed can resume.
"""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from fedwitness.fl_nodes import events as node_events
from fedwitness.fl_nodes.events import CostMeasured, Event, GlobalModelPublished, LocalModelPublished

from ..errors import InputError
from . import events as run_events

AnEvent = TypeVar("AnEvent", bound=Event)

_LINE_START = b'{"kind": "'
# Made once, since `json.dumps` and `json.loads` have a set-up cost for each event.
_DECODER = json.JSONDecoder()
_ENCODER = json.JSONEncoder(
    check_circular=False, default=lambda value: float(value) if isinstance(value, Real) else repr(value)
)
_TYPES: dict[str, type[Event]] = {
    member.kind: member
    for module in (node_events, run_events)
    for member in vars(module).values()
    if isinstance(member, type) and issubclass(member, Event) and hasattr(member, "kind")
}


@dataclass(frozen=True)
class EventWriter:
    """Appends each event to an open file or pipe in one write, so that processes can share it."""

    descriptor: int

    def __call__(self, event: Event) -> None:
        # The first newline keeps a line that was cut short from spoiling this one.
        line = b"\n%s\n" % _ENCODER.encode(_as_stored(event)).encode()
        if os.write(self.descriptor, line) < len(line):
            os.write(self.descriptor, line)  # Raises the error that cut the first write short.


class Journal:
    """An open journal. `write` appends an event, and `news` reads those that any process has appended."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self.write = EventWriter(self._descriptor)
        self._file = path.open("rb")

    def news(self) -> Iterator[Event]:
        """Yield the events since the last call. If the caller is interrupted, the rest wait for the next."""
        return parse_events(iter(self._whole_line, b""), self._file.name)

    def _whole_line(self) -> bytes:
        if (line := self._file.readline()).endswith(b"\n"):
            return line
        self._file.seek(-len(line), os.SEEK_CUR)
        return b""

    def close(self) -> None:
        self._file.close()
        os.close(self._descriptor)


def parse_events(lines: Iterable[bytes], source: object) -> Iterator[Event]:
    """Yield the event of each line, skipping unknown kinds and lines that a full disk cut short.

    Raises `InputError`, which names `source`, if a whole line lacks a field that its event needs.
    """
    for line in lines:
        if not line.endswith(b"}\n"):
            continue
        try:
            event = _from_stored(_DECODER.raw_decode(line.decode())[0])
        except ValueError:
            continue
        except (TypeError, KeyError):
            raise InputError(f"{source} is damaged: {line.strip()!r:.80} is not a whole event") from None
        if event:
            yield event


def read_events(journal: Path, event_type: type[AnEvent]) -> list[AnEvent]:
    """Read the events of one type, without parsing the others."""
    start = b'%s%s"' % (_LINE_START, event_type.kind.encode())
    with journal.open("rb") as file:
        events = parse_events((line for line in file if line.startswith(start)), journal)
        return [event for event in events if isinstance(event, event_type)]


def first_damaged_line(journal: Path) -> int | None:
    """Return the number of the first line that is neither an event nor the start of one, if there is such a line."""
    with journal.open("rb") as file:
        for number, line in enumerate(file, start=1):
            # A power cut can leave zeros.
            if not (line.isascii() and _LINE_START.startswith(line.strip(b"\0\n")[: len(_LINE_START)])):
                return number
    return None


def _as_stored(event: Event) -> dict[str, Any]:
    stored = {"kind": event.kind, **vars(event)}
    if isinstance(event, CostMeasured):  # The most frequent event, and most of its fields are 0.
        return {name: value for name, value in stored.items() if value or name == "round_id"}
    return stored


def _from_stored(stored: dict[str, Any]) -> Event | None:
    kind = stored.pop("kind")
    if kind == GlobalModelPublished.kind:  # Two types share this kind.
        event_type: type[Event] = GlobalModelPublished if "cohort" in stored else LocalModelPublished
    elif kind in _TYPES:
        event_type = _TYPES[kind]
    else:
        return None
    try:
        return event_type(**stored)
    except TypeError:  # Another release may have written further fields.
        return event_type(**{field.name: stored[field.name] for field in fields(event_type) if field.name in stored})
