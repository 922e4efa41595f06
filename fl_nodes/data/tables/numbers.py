"""Reads a file's columns of numbers, and refuses a spelling that could mean two things."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError
from .arrow import Cells, joined, pa, pc
from .csv_file import PADDING, CsvFile, folded
from .spelling import NUMBER, THOUSANDS_MARKS, MissingMarks, read_number

Numbers = NDArray[np.float64]


def read_numbers(
    file: CsvFile, names: Sequence[str], decimal: str | None, missing: MissingMarks, labels: Sequence[str] = ()
) -> tuple[Numbers, str]:
    """Return an array of (columns, rows) with NaN for a missing value, and the file's decimal mark.

    `labels` are those of `names` that are to be predicted.
    """
    kind = file.columns[names[0]].type if names else pa.float64()
    cells = joined((file.columns[name] for name in names), kind)
    if kind == pa.float64():
        values, decimal = cells.to_numpy(), decimal or "."
    else:
        values, decimal = _from_text(cells, file, names, decimal, missing, labels)
    if missing.numbers:
        values = np.where(np.isin(values, missing.numbers), np.nan, values)
    return values.reshape(len(names), len(file)), decimal


def _from_text(
    cells: Cells, file: CsvFile, names: Sequence[str], decimal: str | None, missing: MissingMarks, labels: Sequence[str]
) -> tuple[Numbers, str]:
    def place(index: int) -> str:
        return file.place(index % len(file), names[index // len(file)])

    # From the cheapest way to read them to the most general. Each gives the same numbers, or none.
    for form in _cleaning_stages(cells, missing):
        if found := _plain(form, ".", decimal, file.delimiter) or _plain(form, ",", decimal, file.delimiter):
            return found
    decimal = decimal or _decimal_mark(form, file.delimiter, place)
    values = _spelled(form, decimal)
    for index in np.flatnonzero(~np.isfinite(values) & form.is_valid().to_numpy())[:1].tolist():
        cell = form[index].as_py()
        column = names[index // len(file)]
        advice = _advice(cell, column, is_label=column in labels, is_first_row=index % len(file) == 0)
        raise DataError("data.path", f"{place(index)}: {cell!r:.60} is not a number. {advice}")
    return values, decimal


def _cleaning_stages(cells: Cells, missing: MissingMarks) -> Iterator[Cells]:
    """Yield the cells as they are, then with null for a missing value, then without padding too."""
    yield cells
    marks = pa.array(missing.texts)
    yield pc.if_else(pc.is_in(cells, marks), None, cells)
    cells = pc.utf8_trim(cells, PADDING)
    yield pc.if_else(pc.is_in(cells, marks), None, cells)


def _plain(cells: Cells, mark: str, decimal: str | None, delimiter: str) -> tuple[Numbers, str] | None:
    """Read the numbers if all are bare digits and `mark` is clearly the decimal mark, or return None."""
    if decimal not in (None, mark):
        return None
    try:
        # A cast goes on past a bad cell, slowly, so a few cells are tried first.
        for part in cells[:1000], cells:
            values = (part if mark == "." else _with_marks_swapped(part)).cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    if np.count_nonzero(np.isfinite(values)) != len(cells) - cells.null_count:
        return None
    if decimal or (mark, delimiter) == (".", ","):
        return values, mark
    fractions = (cells[index].as_py() for index in np.flatnonzero(values > np.floor(values))[:100].tolist())
    other = "," if mark == "." else "."
    return (values, mark) if any(read_number(cell, other) is None for cell in fractions) else None


def _with_marks_swapped(cells: Cells) -> Cells:
    """Swap points and commas in all cells at once, in their bytes."""
    swap, chunks = bytes.maketrans(b",.", b".,"), []
    for chunk in cells.chunks:
        validity, offsets, text = chunk.buffers()
        buffers = [validity, offsets, pa.py_buffer(bytes(text or b"").translate(swap))]
        chunks.append(pa.Array.from_buffers(pa.string(), len(chunk), buffers, offset=chunk.offset))
    return pa.chunked_array(chunks, pa.string())


def _spelled(cells: Cells, decimal: str) -> Numbers:
    """Read numbers in any spelling, with NaN for a cell that holds none."""
    cells = pc.if_else(pc.match_substring_regex(cells, NUMBER[decimal]), cells, None)
    for old in THOUSANDS_MARKS + ".,".replace(decimal, ""):
        cells = pc.replace_substring(cells, old, "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")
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


def _advice(cell: str, column: str, *, is_label: bool, is_first_row: bool) -> str:
    if folded(cell) == column:
        return "Remove the repeated header. To join files, list them under data.path."
    header = " If this line is a header or holds units, remove it." if is_first_row else ""
    gap = "If the cell marks a missing value, list it under data.missing."
    if is_label:
        return f"If the column holds classes, set objective: classification. {gap}{header}"
    return f"If the column is text, list it as categorical, or ignore it. {gap}{header}"
