"""Prints to the terminal. Text from a file or a ledger is never read as markup or as a control sequence."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..runs.results import format_number

INTERRUPTED = 130

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED = 10_000


def text(value: object, style: str = "") -> Text:
    """Return the value as styled text, with its control characters escaped."""
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(value)), style)


def say(*parts: str | Text, console: Console = out) -> None:
    """Print one line. It is left to the terminal to wrap, so that paths and commands can be copied."""
    console.print(Text.assemble(*(text(p) if isinstance(p, str) else p for p in parts)), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for n, header in enumerate(headers):
        table.add_column(header, justify="right" if n in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    # A file or a pipe has no width to keep to.
    (out if out.is_terminal else Console(width=_UNWRAPPED)).print(table)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def figure(value: float | None) -> str:
    return format_number(value)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
