"""Reads one CSV file into named columns."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError
from ..text_file import read_text
from .arrow import Cells, arrow_csv, joined, pa, pc

MAX_BYTES = 2**29
PADDING = " \t\r\n\u00a0\u200b\ufeff"
_LINES_ABOVE_HEADER = 20


def tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip(PADDING)


def folded(name: str) -> str:
    """Normalise a name's case and spaces, for comparing it with others."""
    return " ".join(tidy(name).casefold().split())


@dataclass(frozen=True)
class NumberHint:
    """All columns but `text_columns` should hold numbers. If all are plain, they are read as such, which is quicker."""

    text_columns: Collection[str]
    missing_marks: Collection[str]


@dataclass(frozen=True)
class _Body:
    """The text below the header. `lines_above` is how many lines of the file come before it."""

    path: Path
    text: str
    delimiter: str
    lines_above: int

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is not blank, with the number of its last line."""
        reader = csv.reader(io.StringIO(self.text), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        end = self.lines_above
        try:
            for row in reader:
                end = self.lines_above + reader.line_num
                if any(cell.strip(PADDING) for cell in row):
                    yield end, row
        except csv.Error as error:
            raise DataError("data.path", f"{self.path}, line {end + 1}: {error}. Check its quotes.") from None


@dataclass(frozen=True)
class CsvFile:
    """`columns` has a file's cells by folded name. `repeated` are the names that more than one column has."""

    path: Path
    columns: dict[str, Cells]
    repeated: frozenset[str]
    #: The lines of a file with no header that were taken for its title.
    title_lines: int
    _body: _Body
    _rows: NDArray[np.int64]
    is_one_of_several: bool = False

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def delimiter(self) -> str:
        return self._body.delimiter

    def place(self, row: int, column: str) -> str:
        """Say where a cell is. It reads the rows above it again, so it is for errors only."""
        line, _ = next(islice(self._body.rows(), int(self._rows[row]), None))
        return f"{self.path}, " * self.is_one_of_several + f"line {line}, column {column!r}"

    def only(self, is_kept: NDArray[np.bool_]) -> "CsvFile":
        if is_kept.all():
            return self
        return replace(self, columns=_filtered(self.columns, is_kept), _rows=self._rows[is_kept])

    def split_cells(self, column: str, separator: str) -> tuple["CsvFile", NDArray[np.int64]]:
        """Split a column's cells. Return a file with a row for each piece, and the row here that each comes from."""
        lists = pc.split_pattern(self.columns[column].combine_chunks(), separator)
        rows = pc.list_parent_indices(lists).to_numpy()
        return replace(self, columns={column: pa.chunked_array([lists.flatten()])}, _rows=self._rows[rows]), rows


def read_csv(path: Path, label: str, names: Sequence[str] | None, encoding: str, hint: NumberHint | None) -> CsvFile:
    """Read a file whose header has the column `label`, or whose columns are `names`."""
    text = _read_text(path, encoding)
    top = [line[0] for line in islice(re.finditer(r".*\n|.+", text), 10 * _LINES_ABOVE_HEADER)]
    if names is None:
        header, delimiter, start = _find_header(path, top, label)
        title_lines = 0
    else:
        header = list(map(folded, names))
        delimiter, start, title_lines = _find_first_row(path, top, header, label)
    body = _Body(path, text[sum(map(len, top[:start])) :], delimiter, start)
    cells = _regular_cells(body, header, hint) or _any_cells(body, header, "data.columns" if names else "the header")
    if not len(cells[0]):
        raise DataError("data.path", f"{path} has no rows")
    columns, repeated = {}, set()
    for name, column in zip(header, cells, strict=True):
        if name or not _are_blank([column]).all():
            if name in columns:
                repeated.add(name)
            columns[name] = column
    return CsvFile(path, columns, frozenset(repeated), title_lines, body, np.arange(len(cells[0])))


def _read_text(path: Path, encoding: str) -> str:
    if path.is_dir():
        raise DataError("data.path", f"{path} is a folder. Name a file, or list several.")
    if path.stat().st_size > MAX_BYTES:
        raise DataError("data.path", f"{path} is larger than {MAX_BYTES} bytes")
    return read_text(path, encoding, save_as='"CSV UTF-8"')


def _record(lines: list[str], start: int, delimiter: str) -> tuple[list[str], int]:
    """Return the folded cells of the row that starts on that line, and the line after it."""
    # A name in quotes may span lines. A title's stray quote must not.
    for source, strict in (lines[start:], True), (lines[start : start + 1], False):
        with suppress(csv.Error):
            reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
            return [folded(cell) for cell in next(reader)], start + reader.line_num
    return [], start + 1


def _find_header(path: Path, lines: list[str], label: str) -> tuple[list[str], str, int]:
    """Return the first line that has the label's column, the delimiter that shows it, and the line after it."""
    for start in range(min(len(lines), _LINES_ABOVE_HEADER)):
        for delimiter in ",;\t|":
            header, end = _record(lines, start, delimiter)
            if folded(label) in header and sum(map(bool, header)) > 1:
                return header, delimiter, end
    advice = "Name the column to predict. If the file has no header, name all its columns under data.columns."
    raise DataError("data.label", f"{path} has no header with a column {label!r}. {advice}")


def _find_first_row(path: Path, lines: list[str], names: list[str], label: str) -> tuple[str, int, int]:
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


def _is_title(cells: list[str]) -> bool:
    """Whether a row is blank, or has only words in its first cell."""
    return not any(cells[1:]) and not re.fullmatch(r"[-+.,\de]+", "".join(cells))


def _regular_cells(body: _Body, header: list[str], hint: NumberHint | None) -> list[Cells] | None:
    """Read the columns with Arrow. Return None unless all rows are as long as the header and well quoted."""
    has_quotes = '"' in body.text
    if has_quotes:
        # Arrow lets an open quote swallow the rows below it, and keeps a quote that follows a space.
        cell = rf'("([^"]|"")*"|[^"{body.delimiter}\n]*)'
        if not pc.match_substring_regex(body.text, rf"\A{cell}([{body.delimiter}\n]{cell})*\z").as_py():
            return None
    # A copy that Arrow owns: its reading thread would need Python's lock to free one of ours.
    copy = pa.BufferOutputStream()
    copy.write(body.text.encode())
    content, names = copy.getvalue(), list(map(str, range(len(header))))
    # A block that fits the processor's cache is quickest, unless it cuts a wide table's columns into tiny pieces.
    block = min(max(2**20, 2**14 * len(header)), 2**26)

    def parse(types: list[Any], marks: Collection[str] = ()) -> Any:
        return arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(use_threads=False, block_size=block, column_names=names),
            arrow_csv.ParseOptions(delimiter=body.delimiter, newlines_in_values=has_quotes),
            arrow_csv.ConvertOptions(
                column_types=dict(zip(names, types, strict=True)), null_values=list(marks), check_utf8=False
            ),
        )

    # Where commas part the columns, a bare 1.234 has one meaning, so numbers need not be read as text first.
    if hint and body.delimiter == ",":
        with suppress(pa.ArrowInvalid):
            types = [pa.float64() if name and name not in hint.text_columns else pa.string() for name in header]
            columns = list(parse(types, hint.missing_marks).columns)
            numbers = joined([column for column in columns if column.type == pa.float64()], pa.float64())
            texts = [column for column in columns if column.type == pa.string()]
            if pc.all(pc.is_finite(numbers), min_count=0).as_py() and not _are_blank(texts or columns).any():
                return columns
    with suppress(pa.ArrowInvalid):
        table = parse([pa.string()] * len(header))
        is_blank = _are_blank(table.columns)
        return list((table.filter(~is_blank) if is_blank.any() else table).columns)
    return None


def _any_cells(body: _Body, header: list[str], source: str) -> list[Cells]:
    """Read the columns with the slower `csv` module. Rows may differ in how many empty cells end them."""
    rows, width = [], len(header)
    for line, row in body.rows():
        if len(row) != width:
            if any(map(tidy, row[width:])) or any(header[len(row) :]):
                raise DataError("data.path", f"{body.path}, line {line} has {len(row)} cells, and {source} {width}")
            row = (row + [""] * width)[:width]
        rows.append(row)
    return [pa.chunked_array([column], pa.string()) for column in list(zip(*rows, strict=True)) or [()] * width]


def _are_blank(columns: Sequence[Cells]) -> NDArray[np.bool_]:
    """For each row, whether it is blank in all these columns."""
    is_blank = np.ones(len(columns[0]), bool)
    for cells in columns:
        if cells.type == pa.float64():
            is_blank &= cells.is_null().to_numpy()
        elif is_blank.any():
            is_blank &= pc.binary_length(pc.utf8_trim(cells, PADDING)).to_numpy() == 0
    return is_blank


def _filtered(columns: dict[str, Cells], is_kept: NDArray[np.bool_]) -> dict[str, Cells]:
    mask = pa.array(is_kept)
    return {name: cells.filter(mask) for name, cells in columns.items()}
