"""Numbers the classes of labels that are whole numbers, but may start at 1 or have gaps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import meaning
from ..notes import some
from ..samples import DataSet, Samples
from ..targets import REGRESSION_HINT, are_many_with_gaps

LABEL = "y"


def numbered_set(
    make: Callable[[Samples, Samples, int], DataSet], train: Samples, test: Samples, *, renumber: bool
) -> DataSet:
    """Call `make` with a class for each label that occurs, in rising order."""
    labels = np.union1d(train.y, test.y)
    # Among other labels, -1 mostly marks a sample that has none.
    if labels[0] < 0 and not (renumber and labels.tolist() == [-1, 1]):
        raise ValueError(f"the labels must be whole numbers from 0, or just -1 and 1, and one is {labels[0]}")
    # A silo may hold one class only. It learns of the others from the task.
    if not renumber or len(labels) == 1 or labels.tolist() == list(range(len(labels))):
        return make(train, test, int(labels[-1]) + 1)
    train, test = (Samples(part.x, np.searchsorted(labels, part.y), part.groups) for part in (train, test))
    note = f"Numbered the labels {some(list(map(str, labels)))} as the classes 0 to {len(labels) - 1}."
    # Many labels with gaps between them are more often measurements.
    if are_many_with_gaps(len(labels), int(labels[-1]) - int(labels[0])):
        note += f" {REGRESSION_HINT}"
    return replace(
        make(train, test, len(labels)),
        meaning=[meaning.class_(LABEL, label) for label in labels],
        notes=[note],
    )


def whole_labels(y: NDArray[Any]) -> NDArray[np.int64]:
    """Read whole numbers, a column of them, or one-hot rows as one label for each sample."""
    hint = ""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all():
        y = y.argmax(axis=1) if (y.sum(axis=1) == 1).all() else y
        hint = ". For several labels in a row, set objective: multi-label."
    if y.ndim != 1 or y.dtype.kind not in "biuf" or (y != np.round(y)).any() or (abs(y) >= 2.0**53).any():
        hint = hint or f". {REGRESSION_HINT}" * (y.dtype.kind in "iuf")
        raise ValueError(f"the labels must be whole numbers from 0, or one-hot rows{hint}")
    return y.astype(np.int64)
