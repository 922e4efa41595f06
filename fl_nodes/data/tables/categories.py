"""Reads the columns whose cells are names: the label, a category or the group."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError
from .csv_file import CsvFile
from .spelling import MissingMarks, as_text, folded, read_number, tidy

MAX_CATEGORIES = 1000
MISSING = -1

Codes = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Coded:
    """A column's different `values` in sorted order, and each row's place among them, or `MISSING`."""

    values: list[str | float]
    #: Each value as the data first spells it.
    spellings: list[str]
    codes: NDArray[np.int64]
    #: The keys of `relabel` that no cell matched.
    unused: list[str]


@dataclass(frozen=True)
class _Spelling:
    """One way in which a file spells a value. `code` is its place among the file's different cells."""

    file: CsvFile
    codes: Codes
    code: int
    text: str
    decimal: str
    relabelled_by: str | None

    @property
    def number(self) -> float | None:
        number = read_number(self.text, self.decimal)
        return number if number is not None and abs(number) < 2**53 else None

    def place(self, column: str) -> str:
        return self.file.place(int((self.codes == self.code).argmax()), column)


@dataclass(frozen=True)
class CategoryColumn:
    """Numbers a column's values. They are numbers if all are, so that 1 and 1.0 are one, and else text.

    `listed` are all the values that it may have, if known. One of those is never taken for a missing value.
    """

    name: str
    missing: MissingMarks
    listed: Sequence[str] = ()
    relabel: Mapping[str, str] = field(default_factory=dict)
    most: int | None = MAX_CATEGORIES

    def is_missing(self, file: CsvFile, decimal: str) -> NDArray[np.bool_]:
        texts, codes = self.different_cells(file)
        return np.array([self.is_mark(text, decimal) for text in texts], bool)[codes]

    def read(self, files: Sequence[tuple[CsvFile, str]]) -> Coded:
        """Read the column from these files, each with its decimal mark."""
        spellings: list[_Spelling] = []
        places, codes, total = [], [], 0
        for file, decimal in files:
            texts, own_codes = self.different_cells(file)
            for code, text in enumerate(texts):
                if not self.is_mark(text, decimal):
                    key = self.relabel_key(text, decimal)
                    text, mark = (text, decimal) if key is None else (self.relabel[key], ".")
                    spellings.append(_Spelling(file, own_codes, code, text, mark, key))
                    places.append(total + code)
            codes.append(total + own_codes)
            total += len(texts)
        are_numbers = all(spelling.number is not None for spelling in spellings)
        self._require_one_spelling(spellings, are_numbers)
        meant, spelled = self._values(spellings, are_numbers)
        self._require_few(len(spelled), self.most)
        numbering = {value: number for number, value in enumerate(sorted(spelled))}
        lookup = np.full(total, MISSING, np.int64)
        lookup[places] = [numbering[value] for value in meant]
        unused = sorted(self.relabel.keys() - {spelling.relabelled_by for spelling in spellings})
        return Coded(list(numbering), [spelled[value] for value in numbering], lookup[np.concatenate(codes)], unused)

    def relabel_key(self, text: str, decimal: str) -> str | None:
        """Return the key of `relabel` that matches a cell, if any."""
        return _same_value(text, decimal, self.relabel)

    def different_cells(self, file: CsvFile) -> tuple[list[str], Codes]:
        """Return the column's different cells, and each row's place among them."""
        coded = file.coded(self.name)
        # Several cells may be one value. Far more than that are refused before Python looks at each.
        self._require_few(len(coded.dictionary), self.most and 20 * self.most)
        return list(map(tidy, coded.dictionary.to_pylist())), coded.indices.to_numpy()

    def _require_few(self, count: int, most: int | None) -> None:
        if most and count > most:
            problem = f"column {self.name!r} has {count} different values"
            raise DataError("data.path", f"{problem}; at most {self.most} can be classes or categories")

    def is_mark(self, text: str, decimal: str) -> bool:
        """Whether a cell marks a missing value."""
        return self.missing.match(text, decimal) and _same_value(text, decimal, [*self.listed, *self.relabel]) is None

    def _require_one_spelling(self, spellings: list[_Spelling], are_numbers: bool) -> None:
        seen: dict[object, str] = {}
        for spelling in spellings:
            meaning: object
            if not are_numbers:
                meaning, text = folded(unicodedata.normalize("NFKC", spelling.text)).rstrip("."), spelling.text
            elif spelling.relabelled_by is None:
                # In one file, 250.1 and 250.10 may be two codes. Two files each have their own way with numbers.
                meaning = spelling.file.path, spelling.number
                text = re.sub(rf"[{spelling.decimal}]0+$", "", spelling.text)
            else:
                continue
            other = seen.setdefault(meaning, text)
            if other != text and (are_numbers or not {other, text} <= set(self.listed)):
                advice = "Spell it one way (data.relabel does that for the label), or"
                advice += " give the two different names." if are_numbers else " list both under data.values."
                problem = f"{spelling.place(self.name)}: {spelling.text!r} is {other!r} elsewhere"
                raise DataError("data.path", f"{problem}. {advice}")

    def _values(
        self, spellings: list[_Spelling], are_numbers: bool
    ) -> tuple[list[str | float], dict[str | float, str]]:
        """Return what each spelling means, and all the column's values with a spelling of each."""
        as_numbers = are_numbers and all(read_number(text, ".") is not None for text in self.listed)

        def value(text: str, decimal: str) -> str | float:
            number = read_number(text, decimal) if as_numbers else None
            return text if number is None else number

        listed = {value(text, "."): text for text in self.listed}
        meant, spelled = [], dict[str | float, str]()
        for spelling in spellings:
            meant.append(value(spelling.text, spelling.decimal))
            if listed and meant[-1] not in listed:
                if (same := _same_value(spelling.text, spelling.decimal, self.listed)) is None:
                    raise DataError("data.values", f"{spelling.place(self.name)}: {spelling.text!r:.60} is not listed")
                meant[-1] = same
            spelled.setdefault(meant[-1], spelling.text)
        return meant, listed | spelled


def _same_value(text: str, decimal: str, choices: Mapping[str, str] | Sequence[str]) -> str | None:
    """Return the choice that is spelled so or, failing that, is the same number."""
    if text in choices:
        return text
    number = read_number(text, decimal) if choices else None
    return None if number is None else next((c for c in choices if read_number(c, ".") == number), None)


def texts_of(values: Sequence[str | float]) -> list[str]:
    return list(dict.fromkeys(map(as_text, values)))
