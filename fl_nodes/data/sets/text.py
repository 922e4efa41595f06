"""Texts as rows of token numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

PADDING, UNKNOWN = "<pad>", "<unk>"


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def vocabulary_of(texts: Iterable[Iterable[str]], size: int) -> list[str]:
    """The `size` commonest tokens, after padding and the unknown. Ties go by the alphabet."""
    counts = Counter(token for text in texts for token in text)
    return [PADDING, UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token))[:size]]


def encode(texts: Iterable[Sequence[str]], vocabulary: Sequence[str], length: int) -> NDArray[np.int32]:
    """The first `length` tokens of each, padded in front so that a text ends where its row ends."""
    places = {token: place for place, token in enumerate(vocabulary)}

    def row(text: Sequence[str]) -> list[int]:
        return [0] * (length - len(text)) + [places.get(token, 1) for token in text[:length]]

    return np.fromiter(map(row, texts), np.dtype((np.int32, (length,))))
