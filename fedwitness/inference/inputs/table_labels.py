"""Reads the right answers in a table: classes, numbers, yes-or-no labels or tags."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.tables.arrow import pa
from fedwitness.fl_nodes.data.tables.categories import CategoryColumn
from fedwitness.fl_nodes.data.tables.csv_file import CsvFile
from fedwitness.fl_nodes.data.tables.labels import LabelledFile, TagReader, yes_or_no
from fedwitness.fl_nodes.data.tables.numbers import NumberFormat, read_numbers
from fedwitness.fl_nodes.data.tables.spelling import as_text, read_number

from ...errors import InputError
from .raw import Labels
from .task_format import TaskFormat


@dataclass(frozen=True)
class TableLabels:
    """The label columns `names` of a table."""

    task: TaskFormat
    names: list[str]

    def are_given(self, file: CsvFile, decimal: str) -> NDArray[np.bool_]:
        """Return which rows have a value in every label column."""
        if self.task.has_tags:
            return np.asarray(~TagReader(self._columns, "").is_missing(file, decimal)[0])
        return np.asarray(~np.any([column.is_missing(file, decimal) for column in self._columns], axis=0))

    def read(self, file: CsvFile, decimal: str) -> Labels:
        if self.task.targets == "numbers":
            y = np.column_stack([self._numbers(file, name) for name in self.names])
            is_given = np.asarray(~np.isnan(y).any(axis=1))
            return Labels(y[is_given], is_given)
        file = file.only(is_given := self.are_given(file, decimal))
        if self.task.targets == "classes":
            return Labels(self._class_numbers(file, decimal), is_given)
        if self.task.has_tags:
            return Labels(self._tags(file), is_given)
        part = LabelledFile(file, decimal, np.zeros(0), np.zeros(0))
        return Labels(np.column_stack([yes_or_no(column, part, set()) for column in self._columns]), is_given)

    @property
    def _columns(self) -> list[CategoryColumn]:
        task = self.task
        relabel = {as_text(old): as_text(new) for old, new in (task.table.relabel or {}).items()}
        listed = task.labels if task.targets == "classes" or task.has_tags else ()
        return [CategoryColumn(name, task.missing, listed, relabel, most=None) for name in self.names]

    def _numbers(self, file: CsvFile, name: str) -> NDArray[np.float64]:
        cells, form = pa.chunked_array([file.columns[name]]), NumberFormat(self.task.table.decimal, self.task.missing)
        return read_numbers(cells, form, file.body.delimiter, lambda row: file.place(row, name))[0]

    def _tags(self, file: CsvFile) -> NDArray[Any]:
        if not (separator := self.task.table.separator):
            raise InputError("the task does not say what parts the tags. Give it with --set data.separator=")
        pieces, rows = file.split_cells(self.names[0], separator)
        is_tag = ~replace(self._columns[0], listed=self.task.labels).is_missing(pieces, ".")
        y = np.zeros((len(file), self.task.encoding.classes), np.float32)
        y[rows[is_tag], self._class_numbers(pieces.only(is_tag), ".")] = 1
        return y

    def _class_numbers(self, file: CsvFile, decimal: str) -> NDArray[np.int64]:
        column, is_from_1, numbers = self._columns[0], self.task.reader == "dbpedia", []
        texts, codes = column.different_cells(file)
        for code, text in enumerate(texts):
            key = column.relabel_key(text, decimal)
            label = text if key is None else column.relabel[key]
            if (is_from_1 or label not in self.task.labels) and (number := as_number(label, decimal)) is not None:
                label = as_text(number - is_from_1)
            try:
                numbers.append(self.task.class_number(label))
            except InputError as error:
                advice = self.task.advice(" To rename labels, add --set 'data.relabel={OLD: NEW, ...}'")
                place = file.place(int((codes == code).argmax()), column.name)
                raise InputError(f"{place}: {error}{advice}") from None
        return np.array(numbers, np.int64)[codes]


def as_number(text: str, decimal: str) -> float | None:
    """Read a category as a number. A file's other columns may not show its decimal mark."""
    return next((n for mark in (decimal, ",", ".") if (n := read_number(text, mark)) is not None), None)
