"""Writes CSV files in which a spreadsheet takes no text for a formula."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from .folder import replacing

Row = Mapping[str, Any]


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write a header and the rows, atomically."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        _write(file, columns, [dict(zip(columns, columns, strict=True)), *rows])


def append_csv(path: Path, columns: Sequence[str], row: Row) -> None:
    """Add a row to a file that has these columns."""
    with path.open("a", newline="", encoding="utf-8") as file:
        _write(file, columns, [row])


def _write(file: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    csv.writer(file, lineterminator="\n").writerows([as_plain_text(row.get(name)) for name in columns] for row in rows)


def as_plain_text(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell
