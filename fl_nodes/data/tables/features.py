"""Turns a table's columns into a model's inputs, with the gaps filled and marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .. import meaning
from ..notes import counted, some
from ..samples import DataError
from ..targets import Array
from .categories import MISSING, Coded

# 2 GiB, in single precision.
MAX_VALUES = 2**29


@dataclass(frozen=True)
class FeatureRows:
    """The features of some rows of a table. They are built when they are sliced, so that none is held unscaled."""

    #: (rows, columns), with NaN for a gap.
    numbers: Array
    #: The columns of `numbers` that are features, and those that have a feature for their gaps.
    kept: NDArray[np.intp] | slice
    gapped: NDArray[np.intp]
    #: For each column of `numbers`, what fills its gaps.
    fills: NDArray[np.float64]
    #: Each category's first feature, with its values.
    categories: Sequence[tuple[int, Coded]]
    width: int
    rows: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.width

    def __getitem__(self, part: slice) -> NDArray[np.float64]:
        rows = self.rows[part]
        # `take` is far quicker for short rows, but would first copy an array that is not contiguous.
        numbers = self.numbers.take(rows, axis=0) if self.numbers.flags.c_contiguous else self.numbers[rows]
        x, count = np.zeros((len(rows), self.width)), len(self.fills[self.kept])
        if len(self.gapped):
            gaps = np.isnan(numbers)
            x[:, count : count + len(self.gapped)] = gaps[:, self.gapped]
            numbers = np.where(gaps, self.fills, numbers)
        x[:, :count] = numbers[:, self.kept]
        for start, coded in self.categories:
            codes = coded.codes[rows]
            x[np.arange(len(rows)), start + np.where(codes == MISSING, len(coded.values), codes)] = 1
        return x


@dataclass(frozen=True)
class Features:
    """`train` and `test` have a row for each sample and a column for each of `names`."""

    train: FeatureRows
    test: FeatureRows
    names: list[str]
    notes: list[str]


def features_of(
    columns: Sequence[str],
    numbers: Array,
    categories: Mapping[str, Coded],
    train: NDArray[np.int64],
    test: NDArray[np.int64],
) -> Features:
    """Build the features: the numbers, a mark for each of their columns that has gaps, and one-hot categories.

    `numbers` is (columns, rows), with NaN for a gap. `train` and `test` choose the rows.
    """
    gap_counts = np.count_nonzero(gaps, axis=1) if (gaps := np.isnan(numbers)).any() else np.zeros(len(columns), int)
    gapped: list[int] = np.flatnonzero(gap_counts).tolist()
    fills = np.zeros(len(columns))
    fills[gapped] = [_mean(numbers[n, train].astype(np.float64)) for n in gapped]
    # With no mean and no deviation, the values of the test rows could not be scaled.
    empty = {n for n in gapped if np.isnan(fills[n])}
    kept = [n for n in range(len(columns)) if n not in empty]
    if not kept and not any(coded.values for coded in categories.values()):
        raise DataError("data.path", "the training rows have no column to learn from")
    names = [*(meaning.number(columns[n]) for n in kept), *(meaning.gap(columns[n]) for n in gapped)]
    starts, unknown = [], {}
    for column, coded in categories.items():
        starts.append(len(names))
        names += [meaning.category(column, value) for value in coded.values]
        if count := np.count_nonzero(coded.codes == MISSING):
            names.append(meaning.gap(column))
            unknown[column] = int(count)
    if (total := len(train) + len(test)) * len(names) > MAX_VALUES:
        problem = f"{total} rows of {len(names)} features are more than {MAX_VALUES} values"
        raise DataError("data.path", f"{problem}. Ignore a column with many categories, or use fewer rows.")

    rows = partial(
        FeatureRows,
        numbers.T,
        np.array(kept, np.intp) if empty else slice(None),
        np.array(gapped, np.intp),
        fills,
        list(zip(starts, categories.values(), strict=True)),
        len(names),
    )
    filled = {columns[n]: int(gap_counts[n]) for n in gapped if n not in empty}
    return Features(rows(train), rows(test), names, _notes(filled, unknown, [columns[n] for n in sorted(empty)]))


def _mean(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    # Clipped, or rounding would make a constant column vary, and standardising would blow that up.
    return float(np.clip(known.mean(), known.min(), known.max())) if len(known) else np.nan


def _notes(filled: dict[str, int], unknown: dict[str, int], empty: list[str]) -> list[str]:
    def cells(counts: dict[str, int]) -> tuple[str, str]:
        return counted(sum(counts.values()), "missing cell"), some([f"{n} in {name}" for name, n in counts.items()])

    notes = []
    if filled:
        notes.append("Filled {} with the mean of the training rows, and marked each: {}.".format(*cells(filled)))
    if unknown:
        notes.append("Gave {} a category of their own: {}.".format(*cells(unknown)))
    if empty:
        notes.append(f"Left out {counted(len(empty), 'column')} with no value in the training rows: {some(empty)}.")
    return notes
