"""Prints to the terminal. Text from a file or a ledger is never read as markup or as a control sequence."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from ..runs.results import format_number

INTERRUPTED = 130

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED = 10_000
_GAP = "  "


def text(value: object, style: str = "") -> Text:
    """Return the value as styled text, with its control characters escaped."""
    return Text(_escaped(value), style)


def _escaped(value: object) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(value))


def say(*parts: str | Text, console: Console = out) -> None:
    """Print one line. It is left to the terminal to wrap, so that paths and commands can be copied."""
    console.print(Text.assemble(*(text(p) if isinstance(p, str) else p for p in parts)), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()) -> None:
    """Print the rows in columns. The `numeric` ones are aligned to the right."""
    console = out if out.is_terminal else Console(width=_UNWRAPPED)  # A file or a pipe has no width to keep to.
    cells = [[_escaped(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(headers, *cells, strict=True)]
    if sum(widths) + len(_GAP) * (len(widths) - 1) > console.width or any("\n" in "".join(row) for row in cells):
        table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
        for n, header in enumerate(headers):
            table.add_column(header, justify="right" if n in numeric else "left", overflow="fold")
        for row in cells:
            table.add_row(*map(Text, row))
        console.print(table)
        return

    # Rich takes as long to lay out a row as it takes to verify its record, so it gets only tables that must wrap.
    def line(row: Sequence[str]) -> str:
        pads = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        return _GAP.join(pad + row[n] if n in numeric else row[n] + pad for n, pad in enumerate(pads))

    if any(headers):
        say(Text(line(headers), "bold"), console=console)
    console.print(Segments(Segment(line(row) + "\n") for row in cells), crop=False, end="")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def figure(value: float | None) -> str:
    return format_number(value)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
