"""Makes a data set for next-token from rows of token numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError, DataSet, Samples
from ..targets import UNSCORED


def next_token_set(train: Samples, test: Samples, vocabulary: Sequence[str]) -> DataSet:
    """Make a data set for next-token, from samples whose `y` holds the token that follows each one of `x`.

    Padding is not scored. Nor is a token outside the vocabulary, since predicting "unknown" would count as right.
    """
    parts, unknown = [], []
    for name, part in ("training", train), ("test", test):
        is_text = (part.x > 0) & (part.y > 0)
        is_scored = is_text & (part.y > 1)
        if not is_scored.any():
            raise DataError("data.path", f"the {name} text has no token of the vocabulary to predict")
        unknown.append(1 - np.count_nonzero(is_scored) / np.count_nonzero(is_text))
        kept = part.only(has_scored := np.flatnonzero(is_scored.any(axis=1)))
        parts.append(Samples(kept.x, np.where(is_scored[has_scored], kept.y, np.int64(UNSCORED)), kept.groups))
    shares = f"{100 * unknown[0]:.2g}% of the training text and {100 * unknown[1]:.2g}% of the test text"
    notes = [f"Tokens outside the vocabulary are not scored: {shares}."] if any(unknown) else []
    return DataSet(parts[0], parts[1], vocabulary=vocabulary, notes=notes, targets="tokens")


def shifted(rows: NDArray[np.int32], groups: NDArray[Any] | None) -> Samples:
    """Pair each token of these rows with the next, for `next_token_set`."""
    return Samples(rows[:, :-1], rows[:, 1:], groups)
