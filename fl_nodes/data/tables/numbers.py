"""Reads cells as numbers, and refuses a spelling that could mean two things."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError
from .arrow import Cells, may_hold, pa, pc
from .spelling import NUMBER, PADDING, THOUSANDS_MARKS, MissingMarks, read_number

Numbers = NDArray[np.float64]

_TRIED_FIRST = 500
_OTHER = {".": ",", ",": "."}
_SWAP = bytes.maketrans(b",.", b".,")


@dataclass(frozen=True)
class NumberFormat:
    """The decimal mark that the user named, if any, and what marks a missing value."""

    decimal: str | None
    missing: MissingMarks


class NeedsWholeFile(Exception):
    """A block's numbers cannot be read without the rest of the file."""


class NumberBlocks:
    """Gathers the numbers of a file's blocks. Each block must show its decimal mark itself, and all must agree."""

    def __init__(self, format: NumberFormat, delimiter: str, columns: int) -> None:
        self.decimal = format.decimal
        self._format, self._delimiter, self._columns = format, delimiter, columns
        self._rows = bytearray()  # It grows in place, where joining arrays would need twice the memory.
        self._dtype: type[np.floating[Any]] = np.float32

    def add(self, cells: Cells) -> None:
        """Take in a block's cells, row after row. Raises `NeedsWholeFile`."""
        try:
            values, mark = read_numbers(pa.chunked_array([cells]), self._format, self._delimiter)
        except DataError:
            raise NeedsWholeFile from None
        self.decimal = self.decimal or mark
        if mark not in (None, self.decimal):
            raise NeedsWholeFile
        # Where commas part the columns, a row with no label must not turn the others' 1.234 into a thousand.
        if not self._format.decimal and mark == self._delimiter == "," and may_hold(cells, "."):
            raise NeedsWholeFile
        # Counts and pixels take two or three bytes in the file, and would take eight here.
        if self._dtype is np.float32 and not _fit_single_precision(values):
            self._rows, self._dtype = bytearray(np.frombuffer(self._rows, np.float32).astype(float).data), np.float64
        self._rows += values.astype(self._dtype, copy=False).data

    def values(self) -> NDArray[Any]:
        """Return all the numbers, as (columns, rows)."""
        return np.frombuffer(self._rows, self._dtype).reshape(-1, self._columns).T


def read_numbers(
    cells: Cells,
    format: NumberFormat,
    delimiter: str,
    place: Callable[[int], str] = str,
    advice: Callable[[int, str], str] = lambda index, cell: "",
) -> tuple[Numbers, str | None]:
    """Return the numbers, with NaN for a missing value, and their decimal mark, or None if nothing shows it.

    For an error, `place` says where a cell is, and `advice` what to do if it is no number.
    """
    marks = format.decimal or ".,"
    # From the cheapest way to read them to the most general. Each gives the same numbers, or none.
    for form in _cleaning_stages(cells, format.missing):
        tries = (read(form, mark, format.decimal, delimiter) for read in (_plain, _grouped) for mark in marks)
        if found := next(filter(None, tries), None):
            values, decimal = found
            break
    else:
        decimal = format.decimal or _decimal_mark(form, delimiter, place)
        values = _spelled(form, decimal)
        for index in np.flatnonzero(~np.isfinite(values) & form.is_valid().to_numpy())[:1].tolist():
            cell = form[index].as_py()
            raise DataError("data.path", f"{place(index)}: {cell!r:.60} is not a number. {advice(index, cell)}")
    if format.missing.numbers:
        values = np.where(np.isin(values, format.missing.numbers), np.nan, values)
    return values, decimal


def _fit_single_precision(values: Numbers) -> bool:
    with np.errstate(over="ignore"):
        return bool(((values.astype(np.float32) == values) | np.isnan(values)).all())


def _cleaning_stages(cells: Cells, missing: MissingMarks) -> Iterator[Cells]:
    """Yield the cells as they are, then with null for a missing value, then without padding too."""
    marks = pa.array(missing.texts)
    if not missing.need_text:
        yield cells
    if (some := _spread(cells)).equals(pc.utf8_trim(some, PADDING)):
        yield pc.if_else(pc.is_in(cells, marks), None, cells)
    cells = pc.utf8_trim(cells, PADDING)
    yield pc.if_else(pc.is_in(cells, marks), None, cells)


def _spread(cells: Cells) -> Cells:
    """Return a few cells from all over."""
    return cells.take(np.arange(0, len(cells), 1 + len(cells) // _TRIED_FIRST))


def _plain(cells: Cells, mark: str, decimal: str | None, delimiter: str) -> tuple[Numbers, str | None] | None:
    """Read the numbers if all are bare digits and `mark` is clearly the decimal mark, or return None."""
    try:
        # A cast goes on past a bad cell, slowly, so a few cells are tried first.
        for part in _spread(cells), cells:
            values = (part if mark == "." else _with_marks_swapped(part)).cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    if np.count_nonzero(np.isfinite(values)) != len(cells) - cells.null_count:
        return None
    if decimal or (mark, delimiter) == (".", ","):
        return values, mark
    if not may_hold(cells, mark):
        return values, None
    other = _OTHER[mark]
    # Failing a fraction, any cell may show the mark, as 1.0 does.
    telling = np.concatenate([np.flatnonzero(values > np.floor(values))[:100], np.flatnonzero(~np.isnan(values))[:100]])
    return (values, mark) if any(read_number(cells[n].as_py(), other) is None for n in telling.tolist()) else None


def _grouped(cells: Cells, mark: str, decimal: str | None, delimiter: str) -> tuple[Numbers, str] | None:
    """Do `_plain` for cells of which some have the other mark between their thousands. Only those need a pattern."""
    other, some = _OTHER[mark], _spread(cells).drop_null()
    if not may_hold(some, other):
        return None
    telling = (cell for cell in some[:100].to_pylist() if mark in cell and read_number(cell, other) is None)
    if not (decimal or any(telling)):
        return None
    has_other = pc.match_substring(cells, other).fill_null(False)
    if not (found := _plain(pc.if_else(has_other, None, cells), mark, mark, delimiter)):
        return None
    values, grouped = found[0].copy(), _spelled(cells.filter(has_other), mark)
    values[has_other.to_numpy()] = grouped
    return (values, mark) if np.isfinite(grouped).all() else None


def _with_marks_swapped(cells: Cells) -> Cells:
    """Swap points and commas in all cells at once, in their bytes."""
    chunks = []
    for chunk in cells.chunks:
        validity, offsets, text = chunk.buffers()
        buffers = [validity, offsets, pa.py_buffer(bytes(text or b"").translate(_SWAP))]
        chunks.append(pa.Array.from_buffers(pa.string(), len(chunk), buffers, offset=chunk.offset))
    return pa.chunked_array(chunks, pa.string())


def _spelled(cells: Cells, decimal: str) -> Numbers:
    """Read numbers in any spelling, with NaN for a cell that holds none."""
    cells = pc.if_else(pc.match_substring_regex(cells, NUMBER[decimal]), cells, None)
    replacements = dict.fromkeys(THOUSANDS_MARKS + _OTHER[decimal], "") | {decimal: ".", "\u2212": "-"}
    for old, new in replacements.items():
        if old != new and may_hold(cells, old):
            cells = pc.replace_substring(cells, old, new)
    return np.asarray(cells.cast(pa.float64()).to_numpy())


def _decimal_mark(cells: Cells, delimiter: str, place: Callable[[int], str]) -> str:
    """Find the one decimal mark that fits all cells."""

    def matching(pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy())

    def first(where: NDArray[np.bool_]) -> str:
        index = int(where.argmax())
        return f"{cells[index].as_py()!r} in {place(index)}"

    point, comma = matching(NUMBER["."]), matching(NUMBER[","])
    only_point, only_comma = point & ~comma, comma & ~point
    if only_point.any() and only_comma.any():
        raise DataError(
            "data.path", f"{first(only_point)} has a decimal point, but {first(only_comma)} a decimal comma"
        )
    if only_point.any() or only_comma.any():
        return "." if only_point.any() else ","
    # Where commas part the columns, 1.234 is no thousand.
    if (doubtful := point & matching("," if delimiter == "," else "[.,]")).any():
        raise DataError("data.decimal", f'{first(doubtful)} may be a fraction or a thousand. Set this to "." or ",".')
    return "."
