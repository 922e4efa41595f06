"""Finds a table's held-out rows in its files again, and writes them as they stand there."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from .body import Body


@dataclass(frozen=True, eq=False)
class HeldOutRows:
    """For each test sample, `files` says which of `bodies` it is in, and `rows` which row of that it is."""

    bodies: Sequence[Body]
    files: NDArray[np.int64]
    rows: NDArray[np.int32]

    def write(self, out: TextIO, samples: NDArray[np.int64] | None = None) -> None:
        """Write a header and the rows of these test samples, or of all, with the first file's columns and delimiter."""
        first, chosen = self.bodies[0], slice(None) if samples is None else samples
        writer = csv.writer(out, delimiter=first.delimiter, lineterminator="\n")
        writer.writerow(first.names)
        for number, body in enumerate(self.bodies):
            places = {name: place for place, name in enumerate(body.names)}
            order = range(len(first.names)) if body.names == first.names else [places.get(n) for n in first.names]
            for row in _rows_at(body, self.rows[chosen][self.files[chosen] == number]):
                writer.writerow(row[place] if place is not None and place < len(row) else "" for place in order)


def _rows_at(body: Body, places: NDArray[np.int32]) -> Iterator[list[str]]:
    return compress((row for _, row in body.rows()), np.bincount(places))
