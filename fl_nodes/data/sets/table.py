"""A user's own CSV table."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..samples import DataError, DataSet, Samples, split, table_set
from ..source import DataSource
from .numbers import decimal_mark, read_number

MAX_BYTES = 2**29
MAX_CATEGORIES = 1000
_LINES_ABOVE_HEADER = 20
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")


@dataclass(frozen=True)
class _Column:
    name: str
    lines: list[int]
    cells: list[str]

    def place(self, row: int) -> str:
        return f"line {self.lines[row]}, column {self.name!r}"


@dataclass(frozen=True)
class Csv(DataSource):
    """Your own table in UTF-8, with a header and a row for each sample. `label` names the column to predict.

    Every other column is a number, unless it is listed as `categorical`, as the `group`, or to `ignore`.
    `values` lists those of the label or of a category, where the file may lack some.
    """

    label: str = "label"
    group: str | None = None
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    values: dict[str, tuple[str | float, ...]] | None = None
    decimal: Literal[".", ","] | None = None
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2

    def shape(self, path: Path) -> DataSet:
        columns, delimiter = _read_columns(path, self.label)

        def take(key: str, name: str) -> _Column:
            if _folded(name) not in columns:
                raise DataError(f"data.{key}", f"{path} has no other column {name!r}. It has: {', '.join(columns)}")
            return columns.pop(_folded(name))

        labels = take("label", self.label)
        groups = None if self.group is None else np.array(_names(take("group", self.group), "."))
        for name in self.ignore:
            take("ignore", name)
        categories = [take("categorical", name) for name in self.categorical]
        if "" in columns:
            raise DataError("data.ignore", f'a column of {path} has no name. Name it, or ignore it as "".')
        if not columns and not categories:
            raise DataError("data.path", f"{path} has no column to learn from")
        cells = (
            (c.place(row), cell) for c in columns.values() for row, cell in enumerate(c.cells) if not cell.isdecimal()
        )
        decimal = self.decimal or decimal_mark(cells, delimiter)
        listed = {_folded(name): values for name, values in (self.values or {}).items()}
        if stray := listed.keys() - {column.name for column in (labels, *categories)}:
            raise DataError("data.values", f"{min(stray)!r} is neither the label nor categorical")
        features: list[NDArray[Any]] = [_numbers(column, decimal) for column in columns.values()]
        meaning = [f"the column {name}" for name in columns]
        for column in categories:
            kinds, codes = _codes(column, decimal, listed.get(column.name, ()))
            features.append(np.equal.outer(codes, np.arange(len(kinds))))
            meaning += [f"{column.name} = {kind}" for kind in kinds]
        classes, y = _codes(labels, decimal, listed.get(labels.name, ()))
        if labels.name not in listed:
            _require_no_lone_class(labels, y)
        meaning += [f"the class {labels.name} = {kind}" for kind in classes]
        train, test = split(Samples(np.column_stack(features), y, groups), self.test_fraction)
        return table_set(train, test, len(classes), meaning)


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip(" \t\r\n\u00a0\u200b\ufeff")


def _folded(name: str) -> str:
    return " ".join(_tidy(name).casefold().split())


def _read_columns(path: Path, label: str) -> tuple[dict[str, _Column], str]:
    """The header is the first line that has the label's column, which also shows the delimiter."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError('it is not in UTF-8. Save it as "CSV UTF-8"') from None
    lines = io.StringIO(text)
    for above, line in enumerate(itertools.islice(lines, _LINES_ABOVE_HEADER)):
        for delimiter in ",;\t|":
            header = [
                _folded(name) for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if _folded(label) in header and sum(map(bool, header)) > 1:
                return _columns(
                    header,
                    csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True),
                    above + 1,
                ), delimiter
    raise DataError("data.label", f"{path} has no header with a column {label!r}. Name the column to predict.")


def _columns(header: list[str], reader: Any, header_line: int) -> dict[str, _Column]:
    numbers, rows = [], []
    for row in reader:
        cells, line = [_tidy(cell) for cell in row], header_line + reader.line_num
        if any(cells[len(header) :]) or (any(cells) and any(header[len(cells) :])):
            raise ValueError(f"line {line} has {len(cells)} cells, and the header {len(header)}")
        if any(cells):
            numbers.append(line)
            rows.append((cells + [""] * len(header))[: len(header)])
    if not rows:
        raise ValueError("it has no rows")
    columns = [
        _Column(name, numbers, list(cells)) for name, *cells in zip(header, *rows, strict=True) if name or any(cells)
    ]
    if twice := [name for name, count in Counter(column.name for column in columns).items() if count > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}")
    return {column.name: column for column in columns}


def _numbers(column: _Column, decimal: str) -> NDArray[np.float64]:
    values = np.array([read_number(cell, decimal) for cell in column.cells], np.float64)
    for row in np.flatnonzero(~np.isfinite(values))[:1]:
        cell = column.cells[row]
        fix = (
            "Fill it in, or remove the row"
            if cell.lower() in _MISSING
            else "If the column is text, list it as categorical, or ignore it"
        )
        raise DataError("data.path", f"{column.place(row)}: {cell!r:.60} is not a number. {fix}.")
    return values


def _names(column: _Column, decimal: str) -> list[Any]:
    """The cells as numbers if all are, so that 1 and 1.0 are one, and else as text."""
    for row, cell in enumerate(column.cells):
        if cell.lower() in _MISSING:
            raise DataError(
                "data.path",
                f"{column.place(row)}: {cell!r} is a missing value. Fill it in, or remove the row.",
            )
    values = {cell: read_number(cell, decimal) for cell in dict.fromkeys(column.cells)}
    are_numbers = all(value is not None and abs(value) < 2**53 for value in values.values())
    spellings: dict[object, str] = {}
    for cell, value in values.items():
        # 250.1 and 250.10 may be two codes, or one number.
        meaning = value if are_numbers else _folded(unicodedata.normalize("NFKC", cell)).rstrip(".")
        spelling = re.sub(rf"[{decimal}]0+$", "", cell) if are_numbers else cell
        if (other := spellings.setdefault(meaning, spelling)) != spelling:
            fix = "Spell it one way, or give the two different names" if are_numbers else "Spell it one way"
            raise DataError(
                "data.path", f"{column.place(column.cells.index(cell))}: {cell!r} is {other!r} elsewhere. {fix}."
            )
    return [values[cell] for cell in column.cells] if are_numbers else column.cells


def _codes(column: _Column, decimal: str, listed: Sequence[str | float]) -> tuple[list[Any], NDArray[np.int64]]:
    """The column's different values in sorted order, and each row's place among them."""
    names = _names(column, decimal)
    numbers = {read_number(value, ".") if isinstance(value, str) else float(value) for value in listed}
    if isinstance(names[0], str) or None in numbers:
        return _numbered(column, column.cells, {_tidy(v) if isinstance(v, str) else f"{v:g}" for v in listed})
    return _numbered(column, names, numbers)


def _numbered(column: _Column, names: list[Any], listed: set[Any]) -> tuple[list[Any], NDArray[np.int64]]:
    places = {kind: place for place, kind in enumerate(sorted(listed or set(names)))}
    if len(places) > MAX_CATEGORIES:
        raise DataError(
            "data.path",
            f"column {column.name!r} has {len(places)} different values; at most {MAX_CATEGORIES} can be classes",
        )
    for row in (row for row, name in enumerate(names) if name not in places):
        raise DataError("data.values", f"{column.place(row)}: {column.cells[row]!r:.60} is not listed")
    return list(places), np.array([places[name] for name in names], np.int64)


def _require_no_lone_class(column: _Column, codes: NDArray[np.int64]) -> None:
    """A class of one row is a slip of the pen or a line of totals."""
    for row in np.flatnonzero(np.bincount(codes)[codes] == 1)[:1]:
        raise DataError(
            "data.path",
            f"{column.place(row)}: no other row has the class {column.cells[row]!r:.60}. Correct or remove it.",
        )
