"""Class numbers for labels that are whole numbers, but may start at 1 or have gaps."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .. import meaning
from ..notes import some
from ..samples import DataSet, Samples

LABEL = "y"


def numbered_set(
    make: Callable[[Samples, Samples, int], DataSet], train: Samples, test: Samples, *, renumber: bool
) -> DataSet:
    """The data set that `make` gives, with a class for each label that occurs, in rising order."""
    labels = np.union1d(train.y, test.y)
    # Among other labels, -1 mostly marks a sample that has none.
    if labels[0] < 0 and not (renumber and labels.tolist() == [-1, 1]):
        raise ValueError(f"the labels must be whole numbers from 0, or just -1 and 1, and one is {labels[0]}")
    # A silo may hold one class only. It learns of the others from the task.
    if not renumber or len(labels) == 1 or labels.tolist() == list(range(len(labels))):
        return make(train, test, int(labels[-1]) + 1)
    train, test = (Samples(part.x, np.searchsorted(labels, part.y), part.groups) for part in (train, test))
    return replace(
        make(train, test, len(labels)),
        meaning=[meaning.label(LABEL, label) for label in labels],
        notes=[f"Numbered the labels {some(list(map(str, labels)))} as the classes 0 to {len(labels) - 1}."],
    )
