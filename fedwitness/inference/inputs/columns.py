"""The columns of a task's table, and how the features follow from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.tables.spelling import read_number

#: The value of a category that has no feature.
UNKNOWN = np.inf


class Columns:
    """Reads the features' phrases. A row "by column" has one value for each of `names`, and NaN for a gap.

    A category's value is the number itself if all of that column's are numbers, and else its place among them.
    """

    def __init__(self, phrases: Sequence[str], means: Sequence[float]) -> None:
        self._places = {phrase: n for n, phrase in enumerate(phrases)}
        # A number's name may hold " = ", which makes the phrase for its gaps look like a category's.
        gaps = {meaning.gap_of(phrase): meaning.column_of(phrase) for phrase in filter(meaning.is_number, phrases)}
        owners = [gaps.get(phrase) or meaning.column_of(phrase) for phrase in phrases]
        self.names = list(dict.fromkeys(owners))
        numbering = {name: n for n, name in enumerate(self.names)}
        #: For each feature: its column, its kind, and the mean that fills a number's gaps or the value of a category.
        self.sources = np.array([numbering[name] for name in owners], np.int64)
        self.is_number = np.array(list(map(meaning.is_number, phrases)))
        self.is_gap = np.array([phrase in gaps or meaning.is_gap(phrase) for phrase in phrases])
        self.values = np.where(self.is_number, means, 0.0)
        #: The columns that hold no numbers, each with its categories and their values.
        self.categories: dict[str, dict[str, float]] = {}
        features: dict[str, list[int]] = {name: [] for name in self.names}
        for n in np.flatnonzero(~self.is_gap).tolist():
            features[owners[n]].append(n)
        for name, own in features.items():
            if not self.is_number[own].any():
                self.categories[name] = self._number_categories([phrases[n].partition(" = ")[2] for n in own], own)

    def _number_categories(self, texts: list[str], features: list[int]) -> dict[str, float]:
        numbers = [read_number(text, ".") for text in texts]
        if None in numbers or len(set(numbers)) < len(texts):
            self.values[features] = range(len(texts))
        else:
            self.values[features], texts = numbers, [text.removesuffix(".0") for text in texts]
        return dict(zip(texts, self.values[features].tolist(), strict=True))

    @property
    def are_features(self) -> bool:
        """Whether a row by column with no gap is a row of features already."""
        return bool(self.is_number.all())

    def value_of(self, column: str, category: str | float) -> float | None:
        """Return the value of a category, or None if the task does not know it."""
        place = self._places.get(meaning.shortened(meaning.category(column, category)))
        return None if place is None else float(self.values[place])

    def marks_gaps(self, column: str) -> bool:
        return meaning.shortened(meaning.gap(column)) in self._places

    def features(self, by_column: NDArray[Any]) -> NDArray[np.float64]:
        """Return the unscaled features. A missing number is the task's mean, and is marked if the task marks it."""
        cells = by_column.take(self.sources, axis=1)
        gaps = np.isnan(cells)
        flags = np.where(self.is_gap, gaps, cells == self.values)
        return np.where(self.is_number, np.where(gaps, self.values, cells), flags)
