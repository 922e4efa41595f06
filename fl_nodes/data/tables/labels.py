"""Reads a table's label columns as classes, numbers, yes-or-no labels or tags."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .. import meaning
from ..notes import counted, some
from ..samples import DataError
from ..targets import REGRESSION_HINT, Array, are_many_with_gaps
from .arrow import pa, pc
from .categories import MAX_CATEGORIES, CategoryColumn, Coded
from .csv_file import CsvFile
from .spelling import PADDING, folded, read_number, tidy
from .stray_rows import require_no_totals, require_real_classes

_TRUTH = dict.fromkeys(("yes", "y", "true", "t"), 1) | dict.fromkeys(("no", "n", "false", "f"), 0)


@dataclass(frozen=True)
class LabelledFile:
    """A file's rows that have a label, with its decimal mark, and its numbers as (columns, rows)."""

    file: CsvFile
    decimal: str
    features: Array
    label_numbers: Array


@dataclass(frozen=True)
class Labels:
    """`y` for all rows of all files, and the phrase for each of a model's outputs."""

    y: Array
    meaning: list[str]
    notes: Sequence[str] = ()
    class_names: Sequence[str] = ()


@dataclass(frozen=True)
class LabelReader:
    columns: Sequence[CategoryColumn]

    @property
    def number_columns(self) -> list[str]:
        """The label columns to read with the features, as numbers with the same decimal mark."""
        return []

    def is_missing(self, file: CsvFile, decimal: str) -> NDArray[np.bool_]:
        """For each label column and each row, whether the cell marks a missing value."""
        return np.array([column.is_missing(file, decimal) for column in self.columns])

    def read(self, files: Sequence[LabelledFile], categories: Collection[Coded]) -> Labels:
        raise NotImplementedError


class ClassReader(LabelReader):
    """Reads one column, whose different values are the classes."""

    def is_missing(self, file: CsvFile, decimal: str) -> NDArray[np.bool_]:
        with self._hinting_at_regression(file):
            return super().is_missing(file, decimal)

    def read(self, files: Sequence[LabelledFile], categories: Collection[Coded]) -> Labels:
        (column,) = self.columns
        with self._hinting_at_regression(files[0].file):
            labels = column.read([(part.file, part.decimal) for part in files])
            if not column.listed:
                features = [part.features for part in files]
                require_real_classes(labels, column.name, [part.file for part in files], features, categories)
        if len(labels.values) < 2:
            problem = f"every row has the class {labels.spellings[0]!r:.60}"
            raise DataError("data.values", f"{problem}. If there are others elsewhere, list them all here.")
        notes = []
        if not column.listed and _look_measured(labels.values):
            notes.append(f"Took the {len(labels.values)} numbers in {column.name} for classes. {REGRESSION_HINT}")
        if lone := np.flatnonzero(np.bincount(labels.codes) == 1).tolist():
            names = some([f"{labels.spellings[code]!r:.60}" for code in lone])
            notes.append(f"Kept {counted(len(lone), 'class', 'classes')} of only one row: {names}.")
        phrases = [meaning.class_(column.name, value) for value in labels.values]
        return Labels(labels.codes, phrases, notes + _unused_notes(labels.unused), labels.spellings)

    @contextmanager
    def _hinting_at_regression(self, file: CsvFile) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            (column,) = self.columns
            texts = map(tidy, file.columns[column.name].unique()[:MAX_CATEGORIES].to_pylist())
            numbers = [read_number(t.replace(",", "."), ".") for t in texts if not column.is_mark(t, ".")]
            if _look_measured(list(set(numbers))):
                raise DataError(error.key, f"{str(error).rstrip('.')}. {REGRESSION_HINT}") from None
            raise


class NumberReader(LabelReader):
    """Reads each column as a number to predict."""

    @property
    def number_columns(self) -> list[str]:
        return [column.name for column in self.columns]

    def is_missing(self, file: CsvFile, decimal: str) -> NDArray[np.bool_]:
        """Find the marks in cells that are still text. Any other shows when the numbers are read."""
        marks = pa.array(self.columns[0].missing.texts)
        gaps = np.zeros((len(self.columns), len(file)), bool)
        for own, name in zip(gaps, self.number_columns, strict=True):
            if name in file.columns:
                own[:] = pc.is_in(pc.utf8_trim(file.columns[name], PADDING), marks).to_numpy(zero_copy_only=False)
        return gaps

    def read(self, files: Sequence[LabelledFile], categories: Collection[Coded]) -> Labels:
        for part in files:
            require_no_totals(part.file, self.columns[0].name, part.label_numbers, part.features)
        y = np.ascontiguousarray(np.hstack([part.label_numbers for part in files]).T, np.float64)
        return Labels(y, list(map(meaning.target, self.number_columns)))


class YesNoReader(LabelReader):
    """Reads each column as a label that a row has or has not: 1 or 0, yes or no, true or false."""

    def read(self, files: Sequence[LabelledFile], categories: Collection[Coded]) -> Labels:
        used: set[str | None] = set()
        y = np.column_stack([np.concatenate([yes_or_no(c, part, used) for part in files]) for c in self.columns])
        constant = [column.name for column, own in zip(self.columns, y.T, strict=True) if own.min() == own.max()]
        if len(constant) == len(self.columns):
            advice = 'If an empty cell means no, set data.relabel to {"": 0}.'
            raise DataError("data.label", f"all rows that have a value for each label have the same labels. {advice}")
        notes = [f"Kept {counted(len(constant), 'label')} with one value in all rows: {some(constant)}."]
        notes = notes * bool(constant) + _unused_notes(self.columns[0].relabel.keys() - used)
        return Labels(y, [meaning.label(column.name) for column in self.columns], notes)


@dataclass(frozen=True)
class TagReader(LabelReader):
    """Reads one column, whose cells list tags. Each different tag is a label, and an empty cell has none."""

    separator: str

    def is_missing(self, file: CsvFile, decimal: str) -> NDArray[np.bool_]:
        column = self.columns[0]
        return replace(column, listed=[*column.listed, ""]).is_missing(file, decimal)[np.newaxis]

    def read(self, files: Sequence[LabelledFile], categories: Collection[Coded]) -> Labels:
        (column,) = self.columns
        # With a row for each tag, the tags are checked and numbered as classes are.
        split = [part.file.split_cells(column.name, self.separator) for part in files]
        tags = replace(column, most=MAX_CATEGORIES).read([(file, ".") for file, _ in split])
        if len(tags.values) < 2:
            problem = f"the column {column.name!r} holds {counted(len(tags.values), 'different tag')}"
            raise DataError("data.values", f"{problem}. If there are others elsewhere, list them all here.")
        starts = np.cumsum([0, *(len(part.file) for part in files)])
        rows = np.concatenate([start + rows for start, (_, rows) in zip(starts, split, strict=False)])
        y = np.zeros((starts[-1], len(tags.values)), np.float32)
        y[rows[tags.codes >= 0], tags.codes[tags.codes >= 0]] = 1
        notes = [f"Found {counted(len(tags.values), 'tag')}: {some([f'{tag!r:.60}' for tag in tags.spellings])}."]
        if untagged := int(np.count_nonzero(~y.any(axis=1))):
            notes.append(f"Kept {counted(untagged, 'row')} with no tag.")
        return Labels(y, [meaning.tag(column.name, tag) for tag in tags.values], notes + _unused_notes(tags.unused))


def yes_or_no(column: CategoryColumn, part: LabelledFile, used: set[str | None]) -> NDArray[np.float32]:
    """Read a file's column as 0 and 1, and add the keys of `relabel` that matched to `used`."""
    texts, codes = column.different_cells(part.file)
    values = []
    for code, text in enumerate(texts):
        used.add(key := column.relabel_key(text, part.decimal))
        meant = text if key is None else column.relabel[key]
        values.append(_TRUTH.get(folded(meant), read_number(meant.replace(",", "."), ".")))
        if values[-1] not in (0, 1):
            place = part.file.place(int((codes == code).argmax()), column.name)
            advice = "Map it with data.relabel, or list it under data.missing. For a list of tags, set data.separator."
            raise DataError("data.path", f"{place}: {meant!r:.60} is not 0 or 1, yes or no, true or false. {advice}")
    return np.array(values, np.float32)[codes]


def _look_measured(values: Sequence[str | float | None]) -> bool:
    """Whether a label's different values are all numbers, with fractions, or many with gaps between them."""
    numbers = [value for value in values if isinstance(value, float)]
    if len(numbers) < len(values) or len(numbers) <= 2:
        return False
    are_many = are_many_with_gaps(len(numbers), max(numbers) - min(numbers))
    return are_many or len(numbers) >= MAX_CATEGORIES or not all(number.is_integer() for number in numbers)


def _unused_notes(keys: Collection[str]) -> list[str]:
    return [f"No row has these labels of data.relabel: {some(list(map(repr, sorted(keys))))}."] if keys else []
