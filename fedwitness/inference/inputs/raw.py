"""Inputs as they were read, before they are scaled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .task_format import TaskFormat


class Labels(NamedTuple):
    """The right answers `y`, as `DataSet.targets` describes them, of the inputs that `is_given` marks."""

    y: NDArray[Any]
    is_given: NDArray[np.bool_]


@dataclass(frozen=True)
class RawInputs:
    """Inputs in the units of the training data. Those of a table are by column, as `Columns` describes."""

    x: NDArray[Any]
    #: Reads the labels, if there are any. Raises `InputError` for one that the task does not know.
    labels: Callable[[], Labels] | None = None
    is_by_column: bool = False
    #: Each picture's file.
    files: Sequence[str] = ()

    def encoded(self, task: TaskFormat, rows: slice = slice(None)) -> NDArray[Any]:
        """Return these rows as the model takes them."""
        if task.is_text:
            return self.x[rows]
        return task.scaled(task.columns.features(self.x[rows]) if self.is_by_column and task.columns else self.x[rows])
