"""Turns a table's columns into a model's inputs, with the gaps filled and marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .. import meaning
from ..notes import counted, some
from ..samples import DataError
from .categories import MISSING, Coded

# 4 GiB, as they are worked on in double precision.
MAX_VALUES = 2**29


@dataclass(frozen=True)
class Features:
    """`x` has a row for each sample and a column for each of `names`."""

    x: NDArray[np.float64]
    names: list[str]
    notes: list[str]


def features_of(
    columns: Sequence[str],
    numbers: NDArray[np.float64],
    categories: Mapping[str, Coded],
    order: NDArray[np.int64],
    train: int,
) -> Features:
    """Build the features: the numbers, a mark for each of their columns that has gaps, and one-hot categories.

    `numbers` is (columns, rows), with NaN for a gap. The rows come in that `order`, whose first `train` are trained on.
    """
    gaps = np.isnan(numbers)
    gap_counts = np.count_nonzero(gaps, axis=1)
    gapped: list[int] = np.flatnonzero(gap_counts).tolist()
    fills = {n: _mean(numbers[n, order[:train]]) for n in gapped}
    # With no mean and no deviation, the values of the test rows could not be scaled.
    empty = {n for n, fill in fills.items() if np.isnan(fill)}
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
    if len(order) * len(names) > MAX_VALUES:
        problem = f"{len(order)} rows of {len(names)} features are more than {MAX_VALUES} values"
        raise DataError("data.path", f"{problem}. Ignore a column with many categories, or use fewer rows.")

    x = np.zeros((len(order), len(names)))
    x[:, : len(kept)] = (numbers[kept] if empty else numbers).take(order, axis=1).T
    for place, n in enumerate(kept):
        if n in fills:
            x[gaps[n, order], place] = fills[n]
    x[:, len(kept) : len(kept) + len(gapped)] = gaps[gapped].take(order, axis=1).T
    for start, coded in zip(starts, categories.values(), strict=True):
        x[np.arange(len(order)), start + np.where(coded.codes == MISSING, len(coded.values), coded.codes)[order]] = 1
    filled = {columns[n]: int(gap_counts[n]) for n in gapped if n not in empty}
    return Features(x, names, _notes(filled, unknown, [columns[n] for n in sorted(empty)]))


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
