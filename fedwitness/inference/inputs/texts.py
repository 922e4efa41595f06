"""Turns texts into the token numbers of a task's vocabulary."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.sets.tokens import TokenTable, words

from ...errors import InputError
from .task_format import TaskFormat

# How each built-in data set with classes cuts a text into tokens.
_TOKENISERS: dict[str, Callable[[str], Sequence[str]]] = {
    "dbpedia": words,
    "sent140": words,
    "shakespeare": str,
    "reddit": str.split,
}


def token_rows(texts: Sequence[str], task: TaskFormat) -> NDArray[np.int64]:
    """Return a row of token numbers for each text, cut and padded as the training texts were."""
    if not (task.data and task.settings):
        raise InputError(
            "the ledger has only a digest of the vocabulary, and the run's data is not at hand. "
            + (task.advice("Give") or "Name the run's scenario with --scenario, or give")
            + " token numbers in an .npz file."
        )
    if task.settings.name not in _TOKENISERS or task.settings.shaper:
        raise InputError("the run's own reader cut its texts into tokens, so give token numbers in an .npz file")
    table = TokenTable()
    coded = table.add(map(_TOKENISERS[task.settings.name], texts))
    return coded.rows(table.numbers(task.data.vocabulary), task.input_shape[0]).astype(np.int64)
