"""From a table's files and settings to a data set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import meaning
from ..notes import counted, some
from ..samples import DataError, DataSet, Samples, split_rows, table_set
from .arrow import pa
from .categories import CategoryColumn, Coded, texts_of
from .csv_file import CsvFile, NumberHint, folded, read_csv
from .features import features_of
from .labels import require_real_classes
from .numbers import read_numbers
from .spelling import MissingMarks, as_text

if TYPE_CHECKING:
    from ..sets.table import Csv


def read_tables(settings: "Csv", paths: Sequence[Path], *, by_file: bool) -> DataSet:
    """Read the files as one table. With `by_file`, a row's group is its file's place in `paths`."""
    data = _Reader(settings).read(paths, by_file)
    pa.default_memory_pool().release_unused()  # Or every process of the run would inherit it.
    return data


class _Reader:
    def __init__(self, settings: "Csv") -> None:
        self._settings = settings
        self._missing = MissingMarks(settings.missing)
        self._listed = {folded(name): texts_of(values) for name, values in (settings.values or {}).items()}
        relabel = {as_text(old): as_text(new) for old, new in (settings.relabel or {}).items()}
        self._label = replace(self._column(settings.label), relabel=relabel)
        for new in relabel.values():
            if self._missing.match(new, ".") and new not in self._label.listed:
                raise DataError("data.relabel", f"{new!r} marks a missing value, so it cannot name a class")
        if settings.columns is not None and self._label.name not in map(folded, settings.columns):
            raise DataError("data.label", f"data.columns has no {settings.label!r}. Name the column to predict.")

    def read(self, paths: Sequence[Path], by_file: bool) -> DataSet:
        settings = self._settings
        texts = {
            folded(name) for name in (settings.label, settings.group or "", *settings.categorical, *settings.ignore)
        }
        hint = None if settings.decimal == "," else NumberHint(texts, self._missing.texts)
        whole = [read_csv(path, settings.label, settings.columns, settings.encoding, hint) for path in paths]
        whole = [replace(file, is_one_of_several=len(paths) > 1) for file in whole]
        columns = self._number_columns(whole)
        files = [self._labelled(file) for file in whole]
        numbers, marks = zip(
            *(read_numbers(file, columns, settings.decimal, self._missing) for file in files), strict=True
        )
        with_marks = list(zip(files, marks, strict=True))
        categories = {folded(name): self._column(name).read(with_marks) for name in settings.categorical}
        labels = self._label.read(with_marks)
        if not self._label.listed:
            require_real_classes(labels, self._label.name, files, numbers, categories.values())
        if len(labels.values) < 2:
            problem = f"every row has the class {labels.spellings[0]!r:.60}"
            raise DataError("data.values", f"{problem}. If there are others elsewhere, list them all here.")

        train, test = split_rows([len(file) for file in files], settings.test_fraction)
        order, groups = np.concatenate([train, test]), self._groups(files, by_file)
        joined = np.hstack(numbers) if len(numbers) > 1 else numbers[0]
        features = features_of(columns, joined, categories, order, len(train))
        parts = (
            Samples(x, labels.codes[rows], None if groups is None else groups[rows])
            for x, rows in zip(np.split(features.x, [len(train)]), (train, test), strict=True)
        )
        classes = [meaning.label(self._label.name, value) for value in labels.values]
        return replace(
            table_set(next(parts), next(parts), len(classes)),
            meaning=[*features.names, *classes],
            class_names=labels.spellings,
            missing_marks=self._missing.own,
            notes=[*features.notes, *_row_notes(whole, labels)],
        )

    def _column(self, name: str) -> CategoryColumn:
        return CategoryColumn(folded(name), self._missing, self._listed.get(folded(name), ()))

    def _number_columns(self, files: Sequence[CsvFile]) -> list[str]:
        """The columns that no key names, after a check of those that one does."""
        settings = self._settings
        keys = {"label": [settings.label], "group": [] if settings.group is None else [settings.group]}
        named: dict[str, str] = {}
        for key, names in (keys | {"ignore": [*settings.ignore], "categorical": [*settings.categorical]}).items():
            for name in names:
                if other := named.get(folded(name)):
                    raise DataError(f"data.{key}", f"the column {name!r} is named under data.{other} already")
                named[folded(name)] = key
                lacking = [file for file in files if folded(name) not in file.columns]
                if lacking and (key != "ignore" or len(lacking) == len(files)):
                    problem = f"{lacking[0].path} has no column {name!r}"
                    raise DataError(f"data.{key}", f"{problem}. It has: {some(list(lacking[0].columns))}")
        for file in files:
            if "" in file.columns and "" not in named:
                raise DataError("data.ignore", f'a column of {file.path} has no name. Name it, or ignore it as "".')
            for name in sorted(name for name in file.repeated if named.get(name) != "ignore"):
                raise DataError("data.path", f"in {file.path}, two columns are named {name!r}. Rename or ignore them.")
        first, *others = files
        for file in others:
            for name in sorted((first.columns.keys() ^ file.columns.keys()) - named.keys()):
                has, lacks = (first, file) if name in first.columns else (file, first)
                problem = f"{has.path} has a column {name!r}, and {lacks.path} has not"
                raise DataError("data.path", f"{problem}. Add it there, or list it under data.ignore.")
        if stray := [name for name in self._listed if named.get(name) in (None, "ignore")]:
            raise DataError("data.values", f"{stray[0]!r} is neither the label nor categorical")
        return [name for name in first.columns if name not in named]

    def _labelled(self, file: CsvFile) -> CsvFile:
        is_missing = self._label.is_missing(file, self._settings.decimal or ".")
        if is_missing.all():
            raise DataError("data.label", f"no row of {file.path} has a value in the column {self._label.name!r}")
        return file.only(~is_missing)

    def _groups(self, files: Sequence[CsvFile], by_file: bool) -> NDArray[Any] | None:
        if self._settings.group is None:
            return np.repeat(np.arange(len(files)), [len(file) for file in files]) if by_file else None
        column = replace(self._column(self._settings.group), most=None)
        for file in files:
            for row in np.flatnonzero(column.is_missing(file, "."))[:1]:
                advice = "Fill it in, or remove the row. If it is a name, list all groups under data.values."
                raise DataError("data.group", f"{file.place(row, column.name)}: the group is missing. {advice}")
        coded = column.read([(file, ".") for file in files])
        return np.array(coded.values)[coded.codes]


def _row_notes(files: Sequence[CsvFile], labels: Coded) -> list[str]:
    notes = [
        f"Took {counted(f.title_lines, 'line')} at the top of {f.path.name} for a title."
        for f in files
        if f.title_lines
    ]
    if unlabelled := sum(map(len, files)) - len(labels.codes):
        notes.append(f"Left out {counted(unlabelled, 'row')} with no label.")
    if lone := np.flatnonzero(np.bincount(labels.codes) == 1).tolist():
        names = some([f"{labels.spellings[code]!r:.60}" for code in lone])
        notes.append(f"Kept {counted(len(lone), 'class', 'classes')} of only one row: {names}.")
    if labels.unused:
        notes.append(f"No row has these labels of data.relabel: {some(list(map(repr, labels.unused)))}.")
    return notes
