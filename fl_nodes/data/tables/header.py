"""Finds a CSV file's header or first row, and its delimiter."""

import csv
import re
from contextlib import suppress
from pathlib import Path

from ..samples import DataError
from .spelling import folded

_LINES_ABOVE_HEADER = 20
#: How many of a file's first lines these functions need.
TOP_LINES = 10 * _LINES_ABOVE_HEADER


def find_header(path: Path, lines: list[str], label: str) -> tuple[list[str], str, int]:
    """Return the first line that has the label's column, the delimiter that shows it, and the line after it."""
    for start in range(min(len(lines), _LINES_ABOVE_HEADER)):
        for delimiter in ",;\t|":
            header, end = _record(lines, start, delimiter)
            if folded(label) in header and sum(map(bool, header)) > 1:
                return header, delimiter, end
    advice = "Name the column to predict. If the file has no header, name all its columns under data.columns."
    raise DataError("data.label", f"{path} has no header with a column {label!r}. {advice}")


def find_first_row(path: Path, lines: list[str], names: list[str], label: str) -> tuple[str, int, int]:
    """Return the delimiter, the line on which the rows start, and how many lines of title are above it."""
    titles = 0
    for start in range(min(len(lines), _LINES_ABOVE_HEADER)):
        # The comma is last, since the others' rows may hold decimal commas.
        records = {delimiter: _record(lines, start, delimiter) for delimiter in ";\t|,"}
        for delimiter, (cells, end) in records.items():
            if len(cells) < len(names) or any(cells[len(names) :]) or _is_title(cells):
                continue
            if cells[: len(names)] == names:
                return delimiter, end, 0
            if folded(label) in cells:
                problem = f"line {start + 1} of {path} is a header with other names, or in another order"
                raise DataError("data.columns", f"{problem}. Remove this key.")
            return delimiter, start, titles
        widest = max((cells for cells, _ in records.values()), key=len)
        if not _is_title(widest) and sum(map(bool, widest)) > 1 and not lines[start].startswith(("#", "%", "|")):
            problem = f"line {start + 1} of {path} has {len(widest)} cells, and this names {len(names)} columns"
            raise DataError("data.columns", problem)
        titles += any(widest)
    problem = f"has no row of {len(names)} cells that commas, semicolons, tabs or bars part"
    raise DataError("data.columns", f"the top of {path} {problem}")


def _record(lines: list[str], start: int, delimiter: str) -> tuple[list[str], int]:
    """Return the folded cells of the row that starts on that line, and the line after it."""
    # A name in quotes may span lines. A title's stray quote must not.
    for source, strict in (lines[start:], True), (lines[start : start + 1], False):
        with suppress(csv.Error):
            reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
            return [folded(cell) for cell in next(reader)], start + reader.line_num
    return [], start + 1


def _is_title(cells: list[str]) -> bool:
    """Whether a row is blank, or has only words in its first cell."""
    return not any(cells[1:]) and not re.fullmatch(r"[-+.,\de]+", "".join(cells))
