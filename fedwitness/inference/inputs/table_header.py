"""Finds where a table's rows start, and which of its columns are the task's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.samples import DataError
from fedwitness.fl_nodes.data.tables.body import Body
from fedwitness.fl_nodes.data.tables.spelling import folded

from ...errors import InputError
from ...runs.results import first_few
from .task_format import TaskFormat

_USUAL_LABELS = ("label", "y", "class")
# So many of the task's columns are each sought in the top of a file.
_MOST_SOUGHT = 5


def find_body(path: Path, task: TaskFormat, needs_labels: bool) -> tuple[Body, list[str]]:
    """Return the rows, and the label columns if it has them. With no header, it has the training files' columns."""
    own, inputs = task.label_columns, task.columns.names if task.columns else []
    choices = [own] if task.columns else [[name] for name in dict.fromkeys([*own[:1], *_USUAL_LABELS])]
    sought = [names[0] for names in choices if names] + sorted(inputs, key=len)[: _MOST_SOUGHT * (not needs_labels)]
    # A title may hold a column's name too.
    body = max(_with_header(path, task, sought), key=lambda body: len(own_names(body, inputs)), default=None)
    if body := body or _without_header(path, task, sought[0], needs_labels):
        return body, next((names for names in choices if set(names) <= set(body.names)), [])
    labels = f"a column {' or '.join(repr(names[0]) for names in choices if names)} for the right labels"
    wanted = labels if needs_labels or not inputs else f"the task's columns ({first_few(inputs)})"
    if task.table.columns:
        advice = f", nor rows of the {len(task.table.columns)} columns of the training files"
    elif not inputs:
        advice = ". The task's inputs have no names, so save those with no label in an .npz file."
    else:
        advice = task.advice(". If it has none, name its columns in order: --set 'data.columns=[a, b, ...]'")
    raise InputError(f"it has no header with {wanted}{advice}")


def own_names(body: Body, columns: Sequence[str]) -> dict[str, str]:
    """Map those of the task's columns that a file has to its names for them. The ledger shortens a long name."""
    names = {meaning.column_of(meaning.number(name)): name for name in body.names}
    return {column: names[column] for column in columns if column in names}


def _with_header(path: Path, task: TaskFormat, sought: Sequence[str]) -> Iterator[Body]:
    for name in sought:
        try:
            yield Body.find(path, name, None, task.table.encoding)
        except DataError as error:
            if error.key != "data.label":
                raise


def _without_header(path: Path, task: TaskFormat, label: str, needs_labels: bool) -> Body | None:
    layouts = [names] if (names := list(map(folded, task.table.columns or ()))) else []
    if not needs_labels:
        layouts += [[name for name in names if name not in task.label_columns] for names in layouts]
        if task.columns and len(task.columns.names) == 1:  # One name alone is not found as a header.
            layouts.append(task.columns.names)
    for names in layouts:
        with suppress(DataError):
            body = Body.find(path, label, names, task.table.encoding)
            if not _starts_with_names(body):
                return body
    return None


def _starts_with_names(body: Body) -> bool:
    """Whether the first row is a header after all, which has another name for the labels."""
    _, cells = next(body.rows(), (0, []))
    return 2 * len(set(map(folded, cells)).intersection(body.names)) > len(body.names)
