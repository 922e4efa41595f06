"""Checks that what a table's label column holds are classes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError
from .categories import Coded
from .csv_file import CsvFile, folded

_TOTALS = ("total", "totals", "grand total", "subtotal", "sum", "mean", "average", "summe", "gesamt")
_MAYBE_MISSING = ("-", "null")


def require_real_classes(
    labels: Coded, column: str, files: Sequence[CsvFile], numbers: Sequence[NDArray[np.float64]]
) -> None:
    """Refuse a line of totals, and a class that may be a missing value. `numbers` has each file's, by column."""
    sizes, start = np.bincount(labels.codes), 0
    for file, values in zip(files, numbers, strict=True):
        codes = labels.codes[start : start + len(file)]
        start += len(file)
        for code, row in zip(*np.unique(codes, return_index=True), strict=True):
            text = labels.spellings[code]
            if folded(text) in _MAYBE_MISSING and "+" not in labels.spellings:
                problem = f"{text!r} may be a missing value. If so, list it under data.missing"
            elif sizes[code] <= len(files) and _is_totals(labels, codes, values, row):
                problem = f"no other row has the class {text!r:.60}, and it looks like a line of totals. Remove it"
            else:
                continue
            advice = "If it is a class, list all classes under data.values."
            raise DataError("data.path", f"{file.place(row, column)}: {problem}. {advice}")


def _is_totals(labels: Coded, codes: NDArray[np.int64], numbers: NDArray[np.float64], row: int) -> bool:
    """Whether a row alone has its class in its file, and is named as a total or holds the others' sums."""
    if np.count_nonzero(codes == codes[row]) > 1:
        return False
    if folded(labels.spellings[codes[row]]).rstrip(":") in _TOTALS:
        return True
    if not isinstance(labels.values[0], str):
        numbers = np.vstack([numbers, np.array(labels.values)[codes]])
    own = numbers[:, row]
    others = np.nansum(numbers, axis=1) - own
    # Zeros add up by chance, and so do a few small counts in a sparse column.
    is_telling = ~np.isnan(own) & (np.count_nonzero(np.nan_to_num(numbers), axis=1) > 2)
    is_sum = is_telling & (own != 0) & np.isclose(own, others, rtol=1e-3, atol=0)
    return bool(is_sum.any() and 2 * is_sum.sum() >= is_telling.sum())
