"""Encodes a table's rows by the features that the ledger names, however few the rows and classes are."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.notes import counted
from fedwitness.fl_nodes.data.samples import DataError, Samples
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.data.tables.body import Body
from fedwitness.fl_nodes.data.tables.categories import CategoryColumn
from fedwitness.fl_nodes.data.tables.csv_file import ColumnRoles, CsvFile, read_csv
from fedwitness.fl_nodes.data.tables.numbers import NumberFormat
from fedwitness.fl_nodes.data.tables.spelling import MissingMarks, as_text, folded, read_number

from ...errors import InputError
from ...plugins.experiments import DATA
from ...runs.results import first_few
from .arrays import encode_inputs
from .task_format import TaskFormat
from .texts import token_rows

_USUAL_LABELS = ("label", "y", "class")
_CLASS, _MARK = meaning.class_("", "").removesuffix(" = "), "a missing value is written "


def encode_table(path: Path, task: TaskFormat, notes: list[str]) -> Samples:
    """Read a CSV file, and return its rows as the model takes them, with their class numbers."""
    try:
        return _Table(path, task).encode(notes)
    except DataError as error:
        # What follows the first sentence is advice on a scenario's keys.
        cause = str(error).partition(". ")[0].removeprefix(f"{path}, ").replace(str(path), "it")
        advice = {"data.decimal": "Write it without a mark for thousands.", "data.encoding": 'Save it as "CSV UTF-8".'}
        raise InputError(f"{cause}. {advice.get(error.key, '')}".strip()) from None


class _Table:
    def __init__(self, path: Path, task: TaskFormat) -> None:
        self._path, self._task = path, task
        reader = task.settings.name if task.settings and not task.settings.shaper else None
        self._is_dbpedia = reader == "dbpedia"
        self._settings = Csv(columns=("label", "title", "text") if self._is_dbpedia else None)
        if task.settings and reader == "csv":
            self._settings = DATA.build(task.settings, Csv)
        phrases, count = task.encoding.meaning, len(task.encoding.feature_mean)
        marks = (phrase.removeprefix(_MARK) for phrase in phrases[count:] if phrase.startswith(_MARK))
        self._missing = MissingMarks([*marks, *self._settings.missing])
        self._classes = [phrase for phrase in phrases[count:] or phrases if phrase.startswith(_CLASS)]
        is_named = len(task.input_shape) == 1 and len(phrases) >= count + task.encoding.classes
        self._features = {phrase: n for n, phrase in enumerate(phrases[:count] if is_named else ())}

    def encode(self, notes: list[str]) -> Samples:
        body, label = self._body()
        numbers, texts = self._columns([name for name in body.names if name and name != label])
        roles = ColumnRoles(
            texts={label, *texts},
            ignored=set(body.names) - {label, *texts, *numbers},
            number_labels=(),
            format=NumberFormat(self._settings.decimal, self._missing),
        )
        whole = read_csv(body, roles)
        for name in sorted({label, *texts, *numbers}.intersection(whole.repeated)):
            raise InputError(f"two columns are named {name!r}")
        relabel = {as_text(old): as_text(new) for old, new in (self._settings.relabel or {}).items()}
        column = CategoryColumn(label, self._missing, self._task.labels, relabel, most=None)
        file = whole.only(~column.is_missing(whole, "."))
        if not len(file):
            raise InputError(f"no row has a label in the column {label!r}")
        if len(file) < len(whole):
            count = counted(len(whole) - len(file), "row")
            notes.append(f"Left out {count} with no label. Only rows with a label are counted and numbered.")
        values, decimal = file.numbers(numbers, roles) if numbers else (np.zeros((0, len(file))), ".")
        x: NDArray[Any]
        if self._features:
            by_name = dict(zip(numbers, values, strict=True))
            x = self._task.scaled(self._lined_up(file, by_name, texts, decimal))
            if gapped := self._unforeseen_gaps(file, by_name, texts, decimal):
                notes.append(
                    f"Cells are missing in {first_few(gapped)}, where the training rows had none missing. "
                    "Such a number was read as the column's mean, and such a category as none of the known ones."
                )
        elif texts:
            x = token_rows(file.columns[texts[0]].to_pylist(), self._task)
        else:
            x = encode_inputs(values.T, self._task, notes)
        return Samples(x, self._class_numbers(file, column, decimal, notes))

    def _body(self) -> tuple[Body, str]:
        """Find the rows, and the label's column. A file with no header has the columns of the training files."""
        settings, labels = self._settings, list(_USUAL_LABELS)
        if self._classes:
            own = self._classes[0].removeprefix(_CLASS).partition(" = ")[0]
            labels = [own] if self._features else list(dict.fromkeys([own, *labels]))
        if self._features and self._task.settings and isinstance(settings.label, str) and settings != Csv():
            labels = [folded(settings.label)]  # The ledger shortens a long name.
        for label in labels:
            try:
                return Body.find(self._path, label, None, settings.encoding), label
            except DataError as error:
                if error.key != "data.label":
                    raise
        if settings.columns:
            with suppress(DataError):
                body = Body.find(self._path, labels[0], settings.columns, settings.encoding)
                if not _starts_with_names(body):
                    return body, labels[0]
        rows = f", nor rows of the {len(settings.columns)} columns of the training files" if settings.columns else ""
        raise InputError(f"it has no header with a column {' or '.join(map(repr, labels))} for the right labels{rows}")

    def _columns(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return those of the file's columns that the task reads as numbers, and those that it reads as text."""
        if self._task.is_text:
            if len(texts := ["text"] if "text" in names else list(names)) != 1:
                raise InputError(f"name the column with the texts 'text'. It has: {first_few(names)}")
            return [], texts
        if not self._features:
            return list(names), []
        wanted = dict.fromkeys(map(meaning.column_of, self._features))
        found = {key: name for name in names if (key := meaning.column_of(meaning.number(name))) in wanted}
        if lacking := [column for column in wanted if column not in found]:
            raise InputError(f"it lacks {counted(len(lacking), 'column')} of the task: {first_few(lacking)}")
        numbers = [name for name in found.values() if self._place(meaning.number(name)) is not None]
        return numbers, [name for name in found.values() if name not in numbers]

    def _lined_up(
        self, file: CsvFile, numbers: dict[str, NDArray[Any]], categories: Sequence[str], decimal: str
    ) -> NDArray[np.float64]:
        """Return the unscaled features. A missing number is the task's mean, and is marked if the task marks it."""
        raw = np.zeros((len(file), len(self._features)))
        for name, values in numbers.items():
            place, gaps = self._place(meaning.number(name)), np.isnan(values)
            assert place is not None
            raw[:, place] = np.where(gaps, self._task.encoding.feature_mean[place], values.astype(np.float64))
            if (mark := self._place(meaning.gap(name))) is not None:
                raw[:, mark] = gaps
        for name in categories:
            column = CategoryColumn(name, self._missing, most=None)
            texts, codes = column.different_cells(file)
            for code, text in enumerate(texts):
                if (place := self._category(file, column, text, decimal, int((codes == code).argmax()))) is not None:
                    raw[codes == code, place] = 1
        return raw

    def _unforeseen_gaps(
        self, file: CsvFile, numbers: dict[str, NDArray[Any]], categories: Sequence[str], decimal: str
    ) -> list[str]:
        """Return the columns with a missing cell for which the task has no feature."""
        gapped = [name for name, values in numbers.items() if np.isnan(values).any()]
        gapped += [
            name
            for name in categories
            if CategoryColumn(name, self._missing, most=None).is_missing(file, decimal).any()
        ]
        return [name for name in gapped if self._place(meaning.gap(name)) is None]

    def _category(self, file: CsvFile, column: CategoryColumn, text: str, decimal: str, row: int) -> int | None:
        """Return the feature that a cell sets, if any."""
        for value in text, _number(text, decimal):
            if value is not None and (place := self._place(meaning.category(column.name, value))) is not None:
                return place
        if column.is_mark(text, decimal):
            return self._place(meaning.gap(column.name))
        start = meaning.category(column.name, "")
        known = [phrase.removeprefix(start) for phrase in self._features if phrase.startswith(start)]
        if not known and self._place(meaning.gap(column.name)) is not None:
            return None  # The training rows had no value in this column.
        raise InputError(f"{file.place(row, column.name)}: the task knows no {text!r:.60}, only {first_few(known, 10)}")

    def _class_numbers(
        self, file: CsvFile, column: CategoryColumn, decimal: str, notes: list[str]
    ) -> NDArray[np.int64]:
        texts, codes = column.different_cells(file)
        if is_from_1 := self._is_dbpedia:
            notes.append("The table's labels were read as in DBpedia's files, from 1. The run's classes count from 0.")
        numbers = []
        for code, text in enumerate(texts):
            key = column.relabel_key(text, decimal)
            label: str | float = text if key is None else column.relabel[key]
            if (is_from_1 or label not in self._task.labels) and (number := _number(str(label), decimal)) is not None:
                label = as_text(number - is_from_1)
            try:
                numbers.append(self._task.class_number(label))
            except InputError as error:
                raise InputError(f"{file.place(int((codes == code).argmax()), column.name)}: {error}") from None
        return np.array(numbers, np.int64)[codes]

    def _place(self, phrase: str) -> int | None:
        return self._features.get(meaning.shortened(phrase))


def _starts_with_names(body: Body) -> bool:
    """Whether the first row is a header after all, which has another name for the labels."""
    _, cells = next(body.rows(), (0, []))
    return 2 * len(set(map(folded, cells)).intersection(body.names)) > len(body.names)


def _number(text: str, decimal: str) -> float | None:
    """Read a category as a number. A file's other columns may not show its decimal mark."""
    return next((n for mark in (decimal, ",", ".") if (n := read_number(text, mark)) is not None), None)
