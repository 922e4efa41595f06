"""Turns texts into token numbers. Python looks at each word once, and at no single character."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

PADDING, UNKNOWN = "<pad>", "<unk>"
BLOCK_TOKENS = 2**16
_WORD = re.compile(r"\w+")

#: Tokens by their places in a `TokenTable`.
Codes = NDArray[np.unsignedinteger[Any]]


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


@dataclass(frozen=True)
class Texts:
    """Texts of these `lengths`, end to end."""

    codes: Codes
    lengths: NDArray[np.int64]

    def rows(self, numbers: NDArray[np.int32], length: int) -> NDArray[np.int32]:
        """Number the first `length` tokens of each text, padded in front so that it ends where its row ends."""
        kept = np.minimum(self.lengths, length)
        rows = np.zeros((len(kept), length), np.int32)
        rows.ravel()[_in_turn(length - kept, kept)] = numbers[self.codes[~_in_turn(kept, self.lengths - kept)]]
        return rows


class TokenTable:
    """The different tokens of some texts, in the order in which they were added."""

    def __init__(self) -> None:
        self._codes: defaultdict[str, int] = defaultdict(count().__next__)

    def add(self, texts: Iterable[Sequence[str]]) -> Texts:
        """Code these texts. Each is a list of tokens, or a string whose characters are its tokens."""
        codes, lengths = [np.zeros(0, np.uint8)], list[int]()
        for block in _blocks(texts):
            lengths += map(len, block)
            if all(isinstance(text, str) for text in block):
                own = self._of_characters("".join(cast(list[str], block)))
            else:
                own = np.fromiter(map(self._codes.__getitem__, chain.from_iterable(block)), np.uint32)
            codes.append(own.astype(np.min_scalar_type(len(self._codes))))
        return Texts(np.concatenate(codes), np.array(lengths, np.int64))

    def vocabulary(self, parts: Iterable[Codes], size: int) -> list[str]:
        """List the `size` commonest tokens of these parts, after padding and the unknown. Ties go by the alphabet."""
        counts = np.zeros(len(self._codes), np.int64)
        for codes in parts:
            np.add.at(counts, codes, 1)
        ranked = sorted((-count, token) for token, count in zip(self._codes, counts.tolist(), strict=True) if count)
        return [PADDING, UNKNOWN, *(token for _, token in ranked[:size])]

    def numbers(self, vocabulary: Sequence[str]) -> NDArray[np.int32]:
        """Return, for each code so far, its token's number in the vocabulary, or that of the unknown."""
        places = {token: place for place, token in enumerate(vocabulary)}
        return np.array([places.get(token, 1) for token in self._codes], np.int32)

    def _of_characters(self, text: str) -> NDArray[np.uint32]:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.intp)
        codes = np.bincount(points).astype(np.uint32)
        present = np.flatnonzero(codes)
        codes[present] = [self._codes[chr(point)] for point in present.tolist()]
        return codes[points]


def _blocks(texts: Iterable[Sequence[str]]) -> Iterator[list[Sequence[str]]]:
    block, size = [], 0
    for text in texts:
        block.append(text)
        if (size := size + len(text)) >= BLOCK_TOKENS:
            yield block
            block, size = [], 0
    yield block


def _in_turn(falses: NDArray[np.int64], trues: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return that many of False and then of True, for each pair of counts."""
    return np.repeat(np.tile([False, True], len(trues)), np.column_stack([falses, trues]).ravel())
