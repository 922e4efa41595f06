"""Finds rows of a table that are no samples, such as totals, repeated headers and footnotes."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError
from ..targets import Array
from .categories import MISSING, Coded
from .csv_file import CsvFile
from .spelling import folded

_TOTALS = ("total", "totals", "grand total", "subtotal", "sum", "mean", "average", "summe", "gesamt")
_MAYBE_MISSING = ("-", "null")


def require_real_classes(
    labels: Coded,
    column: str,
    files: Sequence[CsvFile],
    numbers: Sequence[Array],
    categories: Collection[Coded],
) -> None:
    """Refuse a class that may be a missing value, or whose one row is no sample. `numbers` has each file's."""
    sizes, start = np.bincount(labels.codes), 0
    for file, values in zip(files, numbers, strict=True):
        codes = labels.codes[start : start + len(file)]
        counts = np.bincount(codes)
        for code in np.flatnonzero(counts).tolist():
            text = labels.spellings[code]
            is_lone = counts[code] == 1 and sizes[code] <= len(files)  # Each file may end in its own totals.
            is_mark = folded(text) in _MAYBE_MISSING and "+" not in labels.spellings
            if not (is_lone or is_mark):
                continue
            row = int((codes == code).argmax())
            lone = f"no other row has the class {text!r:.60}, and it looks like"
            if is_mark:
                problem = f"{text!r} may be a missing value. If so, list it under data.missing"
            elif _is_totals(labels, codes, values, row):
                problem = f"{lone} a line of totals. Remove it"
            elif np.isnan(values[:, row]).all() and _shares_no_value(categories, start + row, len(files)):
                problem = f"{lone} a header or a remark. Remove it"
            else:
                continue
            advice = "If it is a class, list all classes under data.values."
            raise DataError("data.path", f"{file.place(row, column)}: {problem}. {advice}")
        start += len(file)


def require_no_totals(file: CsvFile, column: str, labels: Array, features: Array) -> None:
    """Refuse a first or last row that holds the other rows' sums. The arrays are (columns, rows)."""
    for row in 0, len(file) - 1:
        if _holds_sums(labels[:1], row) and _holds_sums([*labels, *features], row):
            problem = "it is the sum of the other rows, so this looks like a line of totals"
            raise DataError("data.path", f"{file.place(row, column)}: {problem}. Remove it.")


def _shares_no_value(categories: Collection[Coded], row: int, files: int) -> bool:
    """Whether each of a row's categories is missing, or occurs no more than once for each file."""
    columns = (coded.codes for coded in categories)
    return all(codes[row] == MISSING or np.count_nonzero(codes == codes[row]) <= files for codes in columns)


def _is_totals(labels: Coded, codes: NDArray[np.int64], numbers: Array, row: int) -> bool:
    """Whether a row is named as a total, or holds the sums of its file's other rows."""
    if folded(labels.spellings[codes[row]]).rstrip(":") in _TOTALS:
        return True
    return _holds_sums(numbers if isinstance(labels.values[0], str) else [*numbers, np.take(labels.values, codes)], row)


def _holds_sums(columns: Array | Sequence[Array], row: int) -> bool:
    own = np.array([column[row] for column in columns], np.float64)
    others = np.array([np.nansum(column, dtype=np.float64) for column in columns]) - own
    not_zero = np.array([np.count_nonzero(abs(column) > 0) for column in columns])
    # Zeros add up by chance, and so do a few small counts in a sparse column.
    is_telling = ~np.isnan(own) & (not_zero > 2)
    is_sum = is_telling & (own != 0) & np.isclose(own, others, rtol=1e-3, atol=0)
    return bool(is_sum.any() and 2 * is_sum.sum() >= is_telling.sum())
