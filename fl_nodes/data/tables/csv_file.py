"""Reads one CSV file into named columns."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError
from .arrow import Cells, pa, pc
from .blocks import Block, Irregular, are_blank
from .body import Body
from .numbers import NeedsWholeFile, NumberBlocks, NumberFormat, read_numbers
from .spelling import folded


@dataclass(frozen=True)
class ColumnRoles:
    """The folded names of the columns that hold `texts`, are `ignored`, or hold numbers to predict.

    All others hold numbers too, in this `format`.
    """

    texts: Collection[str]
    ignored: Collection[str]
    number_labels: Sequence[str]
    format: NumberFormat


@dataclass(frozen=True)
class _Numbers:
    """Columns that were read as numbers already, as (columns, rows), with the file's decimal mark."""

    names: list[str]
    values: NDArray[Any]
    decimal: str


@dataclass(frozen=True)
class CsvFile:
    """`names` are a file's columns, folded. `columns` has the cells of those that are held as text."""

    body: Body
    names: list[str]
    columns: dict[str, Cells]
    _numbers: _Numbers | None
    #: Each row's place in the body.
    rows: NDArray[np.int32]
    is_one_of_several: bool = False
    _coded: dict[str, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def path(self) -> Path:
        return self.body.path

    @property
    def repeated(self) -> list[str]:
        """The names that more than one column has."""
        return sorted(name for name, count in Counter(self.names).items() if count > 1)

    def place(self, row: int, column: str) -> str:
        """Say where a cell is. It reads the rows above it again, so it is for errors only."""
        line, _ = next(islice(self.body.rows(), int(self.rows[row]), None))
        return f"{self.path}, " * self.is_one_of_several + f"line {line}, column {column!r}"

    def coded(self, column: str) -> Any:
        """Return a column of text as Arrow's dictionary array."""
        if column not in self._coded:
            self._coded[column] = self.columns[column].dictionary_encode()
        return self._coded[column]

    def only(self, is_kept: NDArray[np.bool_]) -> "CsvFile":
        if is_kept.all():
            return self
        mask, numbers = pa.array(is_kept), self._numbers
        return replace(
            self,
            columns={name: cells.filter(mask) for name, cells in self.columns.items()},
            _numbers=numbers and replace(numbers, values=numbers.values.T[is_kept].T),
            rows=self.rows[is_kept],
        )

    def numbers(self, features: Sequence[str], roles: ColumnRoles) -> tuple[NDArray[Any], str]:
        """Return these columns and the labels' as (columns, rows), with NaN for a gap, and the file's decimal mark.

        The array is float32 where that changes no value, so compute with it in float64.
        """
        names = [*features, *roles.number_labels]
        if read := self._numbers:
            places = {name: place for place, name in enumerate(read.names)}
            return read.values if names == read.names else read.values[[places[name] for name in names]], read.decimal

        def place(index: int) -> str:
            return self.place(index % len(self), names[index // len(self)])

        def advice(index: int, cell: str) -> str:
            column = names[index // len(self)]
            return _advice(cell, column, is_label=column in roles.number_labels, is_first_row=index % len(self) == 0)

        cells = pa.chunked_array([self.columns[name] for name in names], pa.string())
        values, decimal = read_numbers(cells, roles.format, self.body.delimiter, place, advice)
        return values.reshape(len(names), len(self)), decimal or "."

    def split_cells(self, column: str, separator: str) -> tuple["CsvFile", NDArray[np.int64]]:
        """Split a column's cells. Return a file with a row for each piece, and the row here that each comes from."""
        lists = pc.split_pattern(self.columns[column], separator)
        rows = pc.list_parent_indices(lists).to_numpy()
        pieces = {column: lists.flatten()}
        return replace(self, columns=pieces, _numbers=None, rows=self.rows[rows]), rows


def read_csv(body: Body, roles: ColumnRoles) -> CsvFile:
    """Read a file. Its numbers are converted block by block, so that their text is never held whole."""
    try:
        return _read(body, body.regular_blocks, roles)
    except Irregular:
        pass
    return _read(body, body.any_blocks, roles)


def _read(body: Body, blocks: Callable[[], Iterator[Block]], roles: ColumnRoles) -> CsvFile:
    places = {name: place for place, name in enumerate(body.names)}
    named = {"", *roles.texts, *roles.ignored, *roles.number_labels}
    numbers = [*(name for name in places if name not in named), *filter(places.__contains__, roles.number_labels)]
    try:
        return _collect(body, blocks(), roles, {name: places[name] for name in numbers})
    except NeedsWholeFile:
        pass
    # A cell that is no number may be in a row with no label, or one in another block may settle the decimal mark.
    return _collect(body, blocks(), roles, {})


def _collect(body: Body, blocks: Iterator[Block], roles: ColumnRoles, as_numbers: dict[str, int]) -> CsvFile:
    """Join the blocks. `as_numbers` has the names and places of the columns to convert, and the rest stay text."""
    numbers, count = NumberBlocks(roles.format, body.delimiter, len(as_numbers)), 0
    skipped = {*as_numbers, *roles.ignored} - {""}
    number_places = np.array(list(as_numbers.values()), np.intp)
    text_places, chunks = np.flatnonzero([name not in skipped for name in body.names]), []
    for block in blocks:
        count += len(block)
        chunks.append(block.cells(text_places))
        if as_numbers:
            numbers.add(block.cells(number_places))
    if not count:
        raise DataError("data.path", f"{body.path} has no rows")
    cells, width = pa.concat_arrays(chunks), len(text_places)
    chunks.clear()
    texts = {place: cells.take(np.arange(n, len(cells), width)) for n, place in enumerate(text_places.tolist())}
    kept = [place for place, name in enumerate(body.names) if name or not are_blank(texts[place]).all()]
    return CsvFile(
        body,
        [body.names[place] for place in kept],
        {body.names[place]: texts[place] for place in kept if place in texts},
        _Numbers(list(as_numbers), numbers.values(), numbers.decimal or ".") if as_numbers else None,
        np.arange(count, dtype=np.int32),
    )


def _advice(cell: str, column: str, *, is_label: bool, is_first_row: bool) -> str:
    if folded(cell) == column:
        return "Remove the repeated header. To join files, list them under data.path."
    header = " If this line is a header or holds units, remove it." if is_first_row else ""
    gap = "If the cell marks a missing value, list it under data.missing."
    if is_label:
        return f"If the column holds classes, set objective: classification. {gap}{header}"
    return f"If the column is text, list it as categorical, or ignore it. {gap}{header}"
