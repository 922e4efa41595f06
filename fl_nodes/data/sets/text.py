"""Turns texts into rows of token numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError, DataSet, Samples
from ..targets import UNSCORED

PADDING, UNKNOWN = "<pad>", "<unk>"


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def vocabulary_of(texts: Iterable[Iterable[str]], size: int) -> list[str]:
    """List the `size` commonest tokens, after padding and the unknown. Ties go by the alphabet."""
    counts = Counter(chain.from_iterable(texts))
    return [PADDING, UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token))[:size]]


def encode(texts: Iterable[Sequence[str]], vocabulary: Sequence[str], length: int) -> NDArray[np.int32]:
    """Number the first `length` tokens of each text, padded in front so that it ends where its row ends."""
    places = {token: place for place, token in enumerate(vocabulary)}

    def row(text: Sequence[str]) -> list[int]:
        return [0] * (length - len(text)) + [places.get(token, 1) for token in text[:length]]

    return np.fromiter(map(row, texts), np.dtype((np.int32, (length,))))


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
        y = np.where(is_scored, part.y, np.int64(UNSCORED))
        parts.append(Samples(part.x, y, part.groups).only(np.flatnonzero(is_scored.any(axis=1))))
    shares = f"{100 * unknown[0]:.2g}% of the training text and {100 * unknown[1]:.2g}% of the test text"
    notes = [f"Tokens outside the vocabulary are not scored: {shares}."] if any(unknown) else []
    return DataSet(parts[0], parts[1], vocabulary=vocabulary, notes=notes, targets="tokens")


def shifted(rows: NDArray[np.int32], groups: NDArray[Any] | None) -> Samples:
    """Pair each token of these rows with the next, for `next_token_set`."""
    return Samples(rows[:, :-1], rows[:, 1:], groups)
