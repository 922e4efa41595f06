"""Reads a table's rows by the columns that the ledger names, however few the rows and classes are."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.notes import counted, some
from fedwitness.fl_nodes.data.samples import DataError
from fedwitness.fl_nodes.data.tables.body import Body
from fedwitness.fl_nodes.data.tables.categories import CategoryColumn
from fedwitness.fl_nodes.data.tables.csv_file import ColumnRoles, CsvFile, read_csv
from fedwitness.fl_nodes.data.tables.numbers import NumberFormat
from fedwitness.fl_nodes.data.tables.spelling import folded

from ...errors import InputError
from ...runs.results import first_few
from .arrays import raw_inputs
from .columns import UNKNOWN, Columns
from .raw import Labels, RawInputs
from .table_header import find_body, own_names
from .table_labels import TableLabels, as_number
from .task_format import TaskFormat
from .texts import require_vocabulary, token_rows
from .units import check_columns

# The training reader's advice is on a scenario's keys.
_ADVICE = re.compile(r"\. (?:If|Set|Remove|Name|Save|Map) .*", re.DOTALL)


def read_table(path: Path, task: TaskFormat, notes: list[str], *, needs_labels: bool) -> RawInputs:
    """Read a CSV file. With `needs_labels`, it must have them, and rows that have none are left out."""
    if task.is_text:
        require_vocabulary(task)
    with _worded(path, task):
        body, label_names = find_body(path, task, needs_labels)
        numbers, texts = _input_columns(body, label_names, task)
        used = {*label_names, *texts, *numbers}
        form = NumberFormat(task.table.decimal, task.missing)
        roles = ColumnRoles({*label_names, *texts}, set(body.names) - used, (), form)
        file, labels = read_csv(body, roles), TableLabels(task, label_names)
        for name in sorted(used.intersection(file.repeated)):
            raise InputError(f"two columns are named {name!r}")
        if needs_labels:
            file = _labelled_rows(file, labels, notes)
        elif not body.has_header:
            notes.append(f"Read the columns as {some(body.names)}.")
        values, decimal = file.numbers(numbers, roles) if numbers else (np.zeros((0, len(file))), ".")
        x: NDArray[Any]
        if task.columns:
            x = _by_column(file, dict(zip(numbers, values, strict=True)), decimal, task, task.columns, notes)
        else:
            x = token_rows(file.columns[texts[0]].to_pylist(), task) if texts else raw_inputs(values.T, task, notes)
    if label_names and task.reader == "dbpedia":
        notes.append("The table's labels were read as in DBpedia's files, from 1. The run's classes count from 0.")

    def read_labels() -> Labels:
        with _worded(path, task):
            return labels.read(file, decimal)

    return RawInputs(x, read_labels if label_names else None, is_by_column=bool(task.columns))


@contextmanager
def _worded(path: Path, task: TaskFormat) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        cause = _ADVICE.sub("", str(error)).removeprefix(f"{path}, ").replace(str(path), "it").rstrip(". ")
        advice = {
            "data.decimal": task.advice("Add --set 'data.decimal=\".\"' or 'data.decimal=\",\"'.")
            or "Write it without a mark for thousands.",
            "data.encoding": 'Save it as "CSV UTF-8"'
            + task.advice(", or name its own with --set data.encoding=")
            + ".",
        }
        raise InputError(f"{cause}. {advice.get(error.key, '')}".strip()) from None


def _input_columns(body: Body, labels: Sequence[str], task: TaskFormat) -> tuple[list[str], list[str]]:
    """Return those of the file's columns that the task reads as numbers, and those that it reads as text."""
    names = [name for name in body.names if name and name not in labels]
    if task.is_text:
        if len(texts := ["text"] if "text" in names else names) != 1:
            raise InputError(f"name the column with the texts 'text'. It has: {first_few(names)}")
        return [], texts
    if not task.columns:
        return names, []
    found = own_names(body, task.columns.names)
    if lacking := [column for column in task.columns.names if column not in found]:
        raise InputError(f"it lacks {counted(len(lacking), 'column')} of the task: {first_few(lacking)}")
    texts = [found[column] for column in task.columns.categories]
    numbers = set(found.values()).difference(texts)
    return [name for name in dict.fromkeys(names) if name in numbers], texts  # In the file's order, which copies none.


def _labelled_rows(whole: CsvFile, labels: TableLabels, notes: list[str]) -> CsvFile:
    if not len(file := whole.only(labels.are_given(whole, "."))):
        raise InputError(f"no row has a label in the column {labels.names[0]!r}")
    if len(file) < len(whole):
        count = counted(len(whole) - len(file), "row")
        notes.append(f"Left out {count} with no label. Only rows with a label are counted and numbered.")
    return file


def _by_column(
    file: CsvFile, numbers: dict[str, NDArray[Any]], decimal: str, task: TaskFormat, columns: Columns, notes: list[str]
) -> NDArray[np.float64]:
    names = own_names(file.body, columns.names)
    x = np.empty((len(file), len(names)))
    for n, (column, name) in enumerate(names.items()):
        known = columns.categories.get(column)
        x[:, n] = numbers[name] if known is None else _categories(file, name, known, decimal, task, notes)
    check_columns(x, task, columns, notes)
    gaps = np.isnan(x)
    gapped = compress(names.values(), np.asarray(gaps.any(axis=0)))
    if unforeseen := [name for name in gapped if not columns.marks_gaps(name)]:
        usual = "few or none" if task.has_rare_categories else "none"
        notes.append(
            f"Cells are missing in {first_few(unforeseen)}, where the training rows had {usual} missing. "
            "Such a number was read as the column's mean, and such a category as none of the known ones."
        )
    if len(empty := np.flatnonzero(gaps.all(axis=1))):
        first = file.place(int(empty[0]), "").partition(", column")[0]
        notes.append(f"None of the task's columns has a value in {counted(len(empty), 'row')}, first in {first}.")
    return x


def _categories(
    file: CsvFile, name: str, known: dict[str, float], decimal: str, task: TaskFormat, notes: list[str]
) -> NDArray[np.float64]:
    """Return each row's value in a column of categories."""
    assert task.columns
    column, by_folded = CategoryColumn(name, task.missing, most=None), dict[str, list[float]]()
    for text, value in known.items():
        by_folded.setdefault(folded(text), []).append(value)
    (texts, codes), values, rare = column.different_cells(file), [], []
    for code, text in enumerate(texts):
        spellings = (spelling for spelling in (text, as_number(text, decimal)) if spelling is not None)
        found = [own for spelling in spellings if (own := task.columns.value_of(name, spelling)) is not None]
        if found or column.is_mark(text, decimal):
            values.append(found[0] if found else np.nan)
        elif len(alike := by_folded.get(folded(text), [])) == 1:
            values.append(alike[0])
        elif task.has_rare_categories or not known:
            values.append(UNKNOWN)
            rare += [f"{text!r:.60}"] * bool(known)
        else:
            problem = f"the task knows no {text!r:.60}, only {first_few(list(known), 10)}"
            advice = task.advice(". To read it as a missing value, list it: --set 'data.missing=[...]'")
            raise InputError(f"{file.place(int((codes == code).argmax()), name)}: {problem}{advice}")
    if rare:
        notes.append(
            f"The task knows no {first_few(rare)} in {name}, only {first_few(list(known), 10)}. "
            "It was read as none of those, as rare categories were in training."
        )
    return np.array(values)[codes]
