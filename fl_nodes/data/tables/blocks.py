"""Splits a CSV file's text into cells, a block of rows at a time.

Arrow's own CSV reader takes time and memory for each column of each block, which a wide table cannot afford.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from .arrow import Cells, may_hold, pa, pc
from .spelling import PADDING

# A block that fits the processor's cache is quickest.
BLOCK_CHARACTERS = 2**19
_NEWLINE, _QUOTE = b'\n"'


class Irregular(Exception):
    """A row has too few cells or too many, or its quotes are not as the standard has them."""


@dataclass(frozen=True)
class Block:
    """Some rows of a file. `places` is (rows, columns), and says which of `texts` each cell is."""

    texts: Cells
    places: NDArray[np.intp]
    #: Whether a quote within a cell is still written twice.
    has_doubled_quotes: bool = False

    def __len__(self) -> int:
        return len(self.places)

    def cells(self, columns: NDArray[np.intp]) -> Cells:
        """Return the cells of these columns, row after row."""
        cells = self.texts.take(self.places.take(columns, axis=1).ravel())
        return pc.replace_substring(cells, '""', '"') if self.has_doubled_quotes and may_hold(cells, '"') else cells


def regular_blocks(file: TextIO, delimiter: str, width: int) -> Iterator[Block]:
    """Yield the rows that are not blank. Each must have `width` cells, and may have empty ones after them."""
    cell = rf'( *"([^"]|"")*"|[^"{delimiter}\n]*)'
    well_quoted = rf"\A{cell}([{delimiter}\n]{cell})*\z"
    while text := _whole_rows(file):
        if '"' in text and not pc.match_substring_regex(text, well_quoted).as_py():
            raise Irregular
        texts, places = _split(text, delimiter, width)
        yield Block(texts, _without_blank_rows(texts, places), has_doubled_quotes='"' in text)


def are_blank(cells: Cells) -> NDArray[np.bool_]:
    """Return whether each cell holds nothing but padding."""
    return ~np.asarray(pc.binary_length(pc.utf8_trim(cells, PADDING)), bool)


def _whole_rows(file: TextIO) -> str:
    """Read a block's text, on to a line's end that is outside quotes."""
    lines = [file.read(BLOCK_CHARACTERS) + file.readline()]
    quotes = np.count_nonzero(np.frombuffer(lines[0].encode(), np.uint8) == _QUOTE) if '"' in lines[0] else 0
    while quotes % 2 and (line := file.readline()):
        lines.append(line)
        quotes += line.count('"')
    return "".join(lines)


def _split(text: str, delimiter: str, width: int) -> tuple[Cells, NDArray[np.intp]]:
    """Return the texts and places of well-quoted rows. Cells take turns with what parts them, so no text is moved."""
    content = np.frombuffer((text if text.endswith("\n") else text + "\n").encode(), np.uint8)
    ends = np.flatnonzero((content == ord(delimiter)) | (content == _NEWLINE))
    if has_quotes := '"' in text:
        ends = ends[~np.logical_xor.accumulate(content == _QUOTE)[ends]]
    offsets = np.zeros(2 * len(ends), np.int32)
    offsets[1::2], offsets[2::2] = ends, ends[:-1] + 1
    if has_quotes:
        starts, is_quoted = offsets[::2], content[ends - 1] == _QUOTE
        if len(spaced := np.flatnonzero(is_quoted & (content[starts] != _QUOTE))):
            quotes = np.flatnonzero(content == _QUOTE)
            starts[spaced] = quotes[quotes.searchsorted(starts[spaced])]
        starts += is_quoted
        offsets[1::2] -= is_quoted
    texts = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))
    return texts, np.add.outer(2 * _first_cells(content, ends, width), np.arange(0, 2 * width, 2))


def _first_cells(content: NDArray[np.uint8], ends: NDArray[np.intp], width: int) -> NDArray[np.intp]:
    """Return the number of each row's first cell, given where each cell ends. An empty line is no row."""
    last = np.flatnonzero(content[ends] == _NEWLINE)
    surplus = np.diff(last, prepend=-1) - width
    if surplus.any():
        is_row = np.diff(ends[last], prepend=-1) > 1
        last, surplus = last[is_row], surplus[is_row]
        if (surplus < 0).any() or (ends[last] - ends[last - surplus] != surplus).any():
            raise Irregular
    first: NDArray[np.intp] = last - surplus - (width - 1)
    return first


def _without_blank_rows(texts: Cells, places: NDArray[np.intp]) -> NDArray[np.intp]:
    doubtful = np.flatnonzero(are_blank(texts.take(places[:, 0])))
    if not len(doubtful):
        return places
    is_blank = are_blank(texts.take(places[doubtful].ravel())).reshape(len(doubtful), -1).all(axis=1)
    return np.delete(places, doubtful[is_blank], axis=0)
