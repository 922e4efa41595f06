"""A user's own text files, for predicting the next token."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..samples import DataError, DataSet, Samples
from ..source import DataSource
from ..text_file import open_text
from .text import next_token_set, shifted
from .tokens import BLOCK_TOKENS, PADDING, UNKNOWN, Codes, TokenTable, words

# A token takes 12 bytes in memory, and more while it is read.
MAX_BYTES = 2**27


@dataclass(frozen=True)
class Text(DataSource):
    """Your own text for next-token: a file, a folder of .txt files, or a list of either.

    The end of each file is held out. Both parts are cut into windows of `length` tokens. The vocabulary is the
    commonest tokens of the training parts, except that `bytes` have a fixed one.
    """

    tokens: Literal["characters", "words", "bytes"] = "characters"
    length: Annotated[int, Field(ge=1, le=100_000)] = 80
    vocabulary: Annotated[int, Field(ge=1, le=10**6)] = 10_000
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    encoding: str = "utf-8"
    default_model = "lstm-lm"
    possible_targets = ("tokens",)

    def shape(self, path: Path | Sequence[Path]) -> DataSet:
        """Each entry of a list is a group, and so is each file of a single folder."""
        if isinstance(path, Path):
            files = list(enumerate(_files_in(path)))
        else:
            files = [(group, file) for group, entry in enumerate(path) for file in _files_in(entry)]
        if (size := sum(file.stat().st_size for _, file in files)) > MAX_BYTES:
            raise DataError("data.path", f"the text has {size} bytes, and at most {MAX_BYTES} are read")
        groups = None if isinstance(path, Path) and not path.is_dir() else [group for group, _ in files]
        table = TokenTable()
        train, test = zip(*(self._split(table.add(self._read(file)).codes) for _, file in files), strict=True)
        if not all(any(len(text) > 1 for text in part) for part in (train, test)):
            raise DataError("data.path", f"the text has too few {self.tokens} for a training part and a test part")
        if self.tokens == "bytes":
            vocabulary = [PADDING, UNKNOWN, *map(chr, range(256))]
        else:
            vocabulary = table.vocabulary(train, self.vocabulary)
        numbers = table.numbers(vocabulary)

        def samples(texts: Sequence[Codes]) -> Samples:
            windows = [_windows(numbers[codes], self.length) for codes in texts]
            owners = None if groups is None else np.repeat(groups, list(map(len, windows)))
            return shifted(np.concatenate(windows), owners)

        return next_token_set(samples(train), samples(test), vocabulary)

    def _read(self, file: Path) -> Iterator[Sequence[str]]:
        """Yield a file's tokens, some lines at a time."""
        with open_text(file, self.encoding) as opened:
            while text := unicodedata.normalize("NFC", opened.read(BLOCK_TOKENS) + opened.readline()):
                if "\0" in text:
                    problem = f"{file} holds zero bytes, so it is no text in {self.encoding.upper()}"
                    advice = "Save it as UTF-8, or name its encoding here, such as utf-16."
                    raise DataError("data.encoding", f"{problem}. {advice}")
                if self.tokens == "bytes":
                    text = text.encode().decode("latin-1")  # One character for each byte.
                yield words(text) if self.tokens == "words" else text

    def _split(self, text: Codes) -> tuple[Codes, Codes]:
        cut = len(text) - round(self.test_fraction * len(text))
        return text[:cut], text[cut:]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
    if not (files := sorted(p for p in visible if p.suffix.lower() == ".txt" and p.is_file())):
        raise DataError("data.path", f"{path} holds no .txt file. To read files with other names, list them.")
    return files


def _windows(tokens: NDArray[np.int32], length: int) -> NDArray[np.int32]:
    """Cut rows of `length` + 1 tokens, each starting with the last of the row before. The first is padded in front."""
    if len(tokens) < 2:
        return np.zeros((0, length + 1), np.int32)
    padded = np.pad(tokens, (-(len(tokens) - 1) % length, 0))
    return np.lib.stride_tricks.sliding_window_view(padded, length + 1)[::length]
