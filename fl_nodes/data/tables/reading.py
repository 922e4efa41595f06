"""Reads a table's files into a data set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..notes import counted, some
from ..samples import DataError, DataSet, Samples, split_rows
from ..scaling import mean_and_deviation, scaled
from ..targets import OBJECTIVES
from .arrow import pa
from .body import Body
from .categories import CategoryColumn, texts_of
from .csv_file import ColumnRoles, CsvFile, read_csv
from .features import features_of
from .held_out import HeldOutRows
from .labels import ClassReader, LabelledFile, LabelReader, NumberReader, TagReader, YesNoReader
from .numbers import NumberFormat
from .spelling import MissingMarks, as_text, folded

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
        self._label_names = [settings.label] if isinstance(settings.label, str) else list(settings.label)
        self._labels = self._label_reader()
        for name in self._label_names:
            if settings.columns is not None and folded(name) not in map(folded, settings.columns):
                raise DataError("data.label", f"data.columns has no {name!r}. Name the column to predict.")
        texts = {*map(folded, (*self._label_names, settings.group or "", *settings.categorical))}
        self._roles = ColumnRoles(
            texts=texts.difference(self._labels.number_columns),
            ignored=set(map(folded, settings.ignore)) - texts,
            number_labels=self._labels.number_columns,
            format=NumberFormat(settings.decimal, self._missing),
        )

    def read(self, paths: Sequence[Path], by_file: bool) -> DataSet:
        settings = self._settings
        bodies = (Body.find(path, self._label_names[0], settings.columns, settings.encoding) for path in paths)
        whole = [read_csv(body, self._roles) for body in bodies]
        whole = [replace(file, is_one_of_several=len(paths) > 1) for file in whole]
        columns = self._number_columns(whole)
        labelled = [self._labelled(file, columns) for file in whole]
        files, with_marks = [part.file for part in labelled], [(part.file, part.decimal) for part in labelled]
        categories = {folded(name): self._column(name).read(with_marks) for name in settings.categorical}
        labels = self._labels.read(labelled, categories.values())

        counts = [len(file) for file in files]
        train, test = split_rows(counts, settings.test_fraction, settings.wanted_test_samples)
        groups = self._groups(files, by_file)
        joined = np.hstack([part.features for part in labelled]) if len(files) > 1 else labelled[0].features
        features = features_of(columns, joined, categories, train, test)
        mean, std = mean_and_deviation(features.train)
        parts = (
            Samples(scaled(x, mean, std), labels.y[x.rows], None if groups is None else groups[x.rows])
            for x in (features.train, features.test)
        )
        return DataSet(
            next(parts),
            next(parts),
            len(labels.meaning),
            targets=settings.wanted_targets,
            feature_mean=mean.tolist(),
            feature_std=std.tolist(),
            meaning=[*features.names, *labels.meaning],
            class_names=labels.class_names,
            missing_marks=self._missing.own,
            notes=[*features.notes, *self._row_notes(whole, len(labels.y)), *labels.notes],
            held_out_rows=HeldOutRows(
                [file.body for file in files],
                np.repeat(np.arange(len(files)), counts)[test],
                np.concatenate([file.rows for file in files])[test],
            ),
        )

    def _label_reader(self) -> LabelReader:
        """Choose the reader for the wanted targets, and check the keys that go with it."""
        settings, targets = self._settings, self._settings.wanted_targets
        relabel = {as_text(old): as_text(new) for old, new in (settings.relabel or {}).items()}
        columns = [replace(self._column(name), relabel=relabel) for name in self._label_names]
        for new in relabel.values():
            if self._missing.match(new, ".") and new not in columns[0].listed:
                raise DataError("data.relabel", f"{new!r} marks a missing value, so it cannot name a class")
        if settings.separator is not None and (targets != "labels" or len(columns) > 1):
            raise DataError("data.separator", "this parts the tags of one label column, under objective: multi-label")
        if targets == "classes":
            if len(columns) > 1:
                advice = "For several, set objective: multi-label or regression."
                raise DataError("data.label", f"classification predicts one column. {advice}")
            return ClassReader(columns)
        columns = [replace(column, most=None) for column in columns]
        if settings.separator is not None:
            return TagReader(columns, settings.separator)
        for column in (column for column in columns if column.listed):
            raise DataError("data.values", f"the label {column.name!r} has no classes under {OBJECTIVES[targets]}")
        if targets == "numbers" and relabel:
            raise DataError("data.relabel", "under regression the label has no classes to rename")
        return NumberReader(columns) if targets == "numbers" else YesNoReader(columns)

    def _column(self, name: str) -> CategoryColumn:
        return CategoryColumn(folded(name), self._missing, self._listed.get(folded(name), ()))

    def _number_columns(self, files: Sequence[CsvFile]) -> list[str]:
        """Check the columns that the settings name, and return the others, which hold numbers."""
        settings = self._settings
        keys = {"label": self._label_names, "group": [] if settings.group is None else [settings.group]}
        named: dict[str, str] = {}
        for key, names in (keys | {"ignore": [*settings.ignore], "categorical": [*settings.categorical]}).items():
            for name in names:
                if other := named.get(folded(name)):
                    raise DataError(f"data.{key}", f"the column {name!r} is named under data.{other} already")
                named[folded(name)] = key
                lacking = [file for file in files if folded(name) not in file.names]
                if lacking and (key != "ignore" or len(lacking) == len(files)):
                    problem = f"{lacking[0].path} has no column {name!r}"
                    raise DataError(f"data.{key}", f"{problem}. It has: {some(list(dict.fromkeys(lacking[0].names)))}")
        for file in files:
            if "" in file.names and "" not in named:
                raise DataError("data.ignore", f'a column of {file.path} has no name. Name it, or ignore it as "".')
            for name in (name for name in file.repeated if named.get(name) != "ignore"):
                raise DataError("data.path", f"in {file.path}, two columns are named {name!r}. Rename or ignore them.")
        first, *others = files
        for file in others:
            for name in sorted(({*first.names} ^ {*file.names}) - named.keys()):
                has, lacks = (first, file) if name in first.names else (file, first)
                problem = f"{has.path} has a column {name!r}, and {lacks.path} has not"
                raise DataError("data.path", f"{problem}. Add it there, or list it under data.ignore.")
        if stray := [name for name in self._listed if named.get(name) in (None, "ignore")]:
            raise DataError("data.values", f"{stray[0]!r} is neither the label nor categorical")
        return [name for name in first.names if name not in named]

    def _labelled(self, file: CsvFile, columns: Sequence[str]) -> LabelledFile:
        """Leave out the rows that lack a label, and read the numbers of the others."""
        file = file.only(self._has_labels(file, self._labels.is_missing(file, self._settings.decimal or ".")))
        numbers, mark = file.numbers(columns, self._roles)
        if (gaps := np.isnan(numbers[len(columns) :])).any():
            file = file.only(self._has_labels(file, gaps))
            numbers, _ = file.numbers(columns, replace(self._roles, format=NumberFormat(mark, self._missing)))
        return LabelledFile(file, mark, numbers[: len(columns)], numbers[len(columns) :])

    def _has_labels(self, file: CsvFile, gaps: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return which rows have no gap in any label column, and refuse a file with no such row."""
        has_labels = ~np.asarray(gaps.any(axis=0))
        if not has_labels.any():
            empty = [column.name for column, own in zip(self._labels.columns, gaps, strict=True) if own.all()]
            where = f"the column {empty[0]!r}" if empty else "every label column"
            advice = '. If an empty cell means no, set data.relabel to {"": 0}.' * isinstance(self._labels, YesNoReader)
            raise DataError("data.label", f"no row of {file.path} has a value in {where}{advice}")
        return has_labels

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

    def _row_notes(self, files: Sequence[CsvFile], kept: int) -> list[str]:
        titled = (file.body for file in files if file.body.title_lines)
        notes = [f"Took {counted(f.title_lines, 'line')} at the top of {f.path.name} for a title." for f in titled]
        if unlabelled := sum(map(len, files)) - kept:
            lack = "with no label" if len(self._label_names) == 1 else "with a gap in a label column"
            notes.append(f"Left out {counted(unlabelled, 'row')} {lack}.")
        return notes
