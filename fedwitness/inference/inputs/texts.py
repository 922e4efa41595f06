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


def require_vocabulary(task: TaskFormat) -> tuple[Callable[[str], Sequence[str]], Sequence[str]]:
    """Return the task's tokeniser and its vocabulary. Raises `InputError` if either is not at hand."""
    if not (task.data and task.settings):
        problem = "the model reads texts, but the ledger has only a digest of the vocabulary"
        advice = task.advice("Give") or "The run's data is not at hand. Name its scenario with --scenario, or give"
        raise InputError(f"{problem}. {advice} token numbers in an .npz file.")
    if task.reader not in _TOKENISERS:
        raise InputError("the run's own reader cut its texts into tokens, so give token numbers in an .npz file")
    return _TOKENISERS[task.settings.name], task.data.vocabulary


def token_rows(texts: Sequence[str], task: TaskFormat) -> NDArray[np.int64]:
    """Return a row of token numbers for each text, cut and padded as the training texts were."""
    (tokenise, vocabulary), table = require_vocabulary(task), TokenTable()
    coded = table.add(map(tokenise, texts))
    return coded.rows(table.numbers(vocabulary), task.input_shape[0]).astype(np.int64)
