"""Reads DBPedia-14."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any

import numpy as np
from pydantic import Field

from ..download import Progress, cache_folder, download_once
from ..samples import DataSet, Samples
from ..source import DataSource
from .archive import read_files
from .text import next_token_set, shifted
from .tokens import Texts, TokenTable, words

_URL = "https://drive.google.com/uc?export=download&id=0Bz8a_Dbh9QhbQ2Vic1kxMmZZQ1k"
_CLASSES = 14


@dataclass(frozen=True)
class Dbpedia(DataSource):
    """Openings of Wikipedia articles in 14 classes, 560,000 + 70,000. Titles are left out.

    Under next-token, each opening is a text to continue, and its class is its group.

    Source: Zhang, Zhao and LeCun, "Character-level Convolutional Networks for Text Classification", 2015.
    """

    vocabulary: Annotated[int, Field(ge=1, le=10**6)] = 20_000
    length: Annotated[int, Field(ge=1, le=2000)] = 200
    default_model = "text-cnn"
    possible_targets = ("classes", "tokens")

    def fetch(self, progress: Progress) -> Path:
        archive = cache_folder() / "dbpedia" / "dbpedia_csv.tar.gz"
        download_once(_URL, "dca7b1ae12b1091090db52aa7ec5ca64", archive, progress)
        return archive

    def shape(self, path: Path) -> DataSet:
        """Read the archive, or a folder with train.csv and test.csv."""
        table = TokenTable()
        train, test = read_files(path, "dbpedia_csv", ("train.csv", "test.csv"), partial(_read_rows, table))
        vocabulary = table.vocabulary([train[0].codes], self.vocabulary)

        def samples(part: tuple[Texts, list[int]], length: int) -> Samples:
            return Samples(part[0].rows(table.numbers(vocabulary), length), np.array(part[1], np.int64))

        if self.wanted_targets == "tokens":
            parts = [shifted(*samples(rows, self.length + 1)) for rows in (train, test)]
            return next_token_set(parts[0], parts[1], vocabulary)
        return DataSet(samples(train, self.length), samples(test, self.length), _CLASSES, vocabulary=vocabulary)


def _read_rows(table: TokenTable, file: IO[bytes], name: str) -> tuple[Texts, list[int]]:
    """Return a file's texts and their classes."""
    labels = []

    def texts(reader: Any) -> Iterator[list[str]]:
        for row in filter(None, reader):
            if len(row) != 3 or not (row[0].isdecimal() and 1 <= int(row[0]) <= _CLASSES):
                raise ValueError(f"line {reader.line_num} of {name} is not a class from 1 to 14, a title and a text")
            labels.append(int(row[0]) - 1)
            yield words(row[2])

    with io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        return table.add(texts(csv.reader(text, strict=True))), labels
