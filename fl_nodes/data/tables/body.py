"""Reads the rows below a CSV file's header."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from ..samples import DataError
from ..text_file import open_text
from .arrow import pa
from .blocks import Block, regular_blocks
from .header import TOP_LINES, find_first_row, find_header
from .spelling import PADDING, folded, tidy

MAX_BYTES = 2**29
_SAVE_AS = '"CSV UTF-8"'
_BLOCK_CELLS = 2**16


@dataclass(frozen=True)
class Body:
    """A file's text below the header. `lines_above` is how many lines come before it."""

    path: Path
    encoding: str
    delimiter: str
    lines_above: int
    #: The columns' folded names, and whether the file itself has them.
    names: list[str]
    has_header: bool
    #: The lines of a file with no header that were taken for its title.
    title_lines: int = 0

    @classmethod
    def find(cls, path: Path, label: str, names: Sequence[str] | None, encoding: str) -> "Body":
        """Find the body of a file whose header has the column `label`, or whose columns are `names`."""
        if path.is_dir():
            raise DataError("data.path", f"{path} is a folder. Name a file, or list several.")
        if path.stat().st_size > MAX_BYTES:
            raise DataError("data.path", f"{path} is larger than {MAX_BYTES} bytes")
        with open_text(path, encoding, _SAVE_AS) as file:
            top = list(islice(file, TOP_LINES))
        if names is None:
            header, delimiter, start = find_header(path, top, label)
            return cls(path, encoding, delimiter, start, header, has_header=True)
        header = list(map(folded, names))
        delimiter, start, title_lines = find_first_row(path, top, header, label)
        return cls(path, encoding, delimiter, start, header, has_header=False, title_lines=title_lines)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is not blank, with the number of its last line."""
        with self._opened() as file:
            reader = csv.reader(file, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            end = self.lines_above
            try:
                for row in reader:
                    end = self.lines_above + reader.line_num
                    if any(cell.strip(PADDING) for cell in row):
                        yield end, row
            except csv.Error as error:
                raise DataError("data.path", f"{self.path}, line {end + 1}: {error}. Check its quotes.") from None

    def regular_blocks(self) -> Iterator[Block]:
        """Split whole blocks of rows at once. Raises `Irregular` if they need `any_blocks`."""
        with self._opened() as file:
            yield from regular_blocks(file, self.delimiter, len(self.names))

    def any_blocks(self) -> Iterator[Block]:
        """Read the rows with the slower `csv` module. They may differ in how many empty cells end them."""
        rows = (self._as_long_as_header(line, row) for line, row in self.rows())
        while block := list(islice(rows, 1 + _BLOCK_CELLS // len(self.names))):
            texts = pa.array(chain.from_iterable(block), pa.string())
            yield Block(texts, np.arange(len(texts)).reshape(len(block), -1))

    def _as_long_as_header(self, line: int, row: list[str]) -> list[str]:
        if len(row) == (width := len(self.names)):
            return row
        if any(map(tidy, row[width:])) or any(self.names[len(row) :]):
            source = "the header" if self.has_header else "data.columns"
            raise DataError("data.path", f"{self.path}, line {line} has {len(row)} cells, and {source} {width}")
        return (row + [""] * width)[:width]

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        with open_text(self.path, self.encoding, _SAVE_AS) as file:
            deque(islice(file, self.lines_above), maxlen=0)
            yield file
