"""Keeps the rows of metrics.csv, and the file itself, up to date."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..runs.results import COSTS, METRICS, Metrics
from ..runs.spreadsheets import append_csv, write_csv

Row = dict[str, Any]
Figures = Mapping[str, float | None]


class MetricsTable:
    """The columns are, in order: `METRICS`, those that the scenario adds, `COSTS`, and the objective's scores.

    Where names clash, a plug-in's column gives way to a built-in one and to the objective's own `metric`, and gets
    `own_` before it. Any other score gives way to the plug-in's column, and gets `objective_` before it.
    `rates_of` returns the filters' rates in a round, for the rows from before a filter first rejected an update.
    """

    def __init__(self, path: Path, metric: str, rates_of: Callable[[int], Figures]) -> None:
        self._path = path
        self.metric = metric
        self._rates_of = rates_of
        self._rows: dict[int, Row] = {}
        self._added: list[str] = []
        self._scores: list[str] = []
        #: The last round that has a row, or 0.
        self.last_round = 0
        #: The scores and the plug-ins' figures of the row that was added last, by column.
        self.last_measured: dict[str, float | None] = {}

    def __contains__(self, round_id: int) -> bool:
        return round_id in self._rows

    @property
    def columns(self) -> list[str]:
        return [*METRICS, *self._added, *COSTS, *self._scores]

    @property
    def rows(self) -> list[Row]:
        return [self._rows[number] for number in sorted(self._rows)]

    @property
    def last_row(self) -> Row:
        return self._rows.get(self.last_round, {})

    @property
    def last_score(self) -> float | None:
        """The objective's own metric in the last row."""
        is_built_in = self.metric in ("accuracy", "loss")
        return self.last_row.get(self.metric if is_built_in else self._score_column(self.metric))

    def inherit(self, rows: Metrics) -> None:
        """Start with these rows of another run's file."""
        self._rows, self.last_round = dict(rows), max(rows, default=0)
        columns = [name for name in self.last_row if name not in METRICS]
        costs_start = next((n for n, name in enumerate(columns) if name in COSTS), len(columns))
        self._added, self._scores = columns[:costs_start], [name for name in columns[costs_start:] if name not in COSTS]

    def add(self, built_in: Row, own: Figures, scores: Figures) -> None:
        """Add a round's row. `own` are the figures of plug-ins, and `scores` those of the objective."""
        number, before = built_in["round"], self.columns
        own = {f"own_{name}" if name in built_in or name == self.metric else name: own[name] for name in own}
        rates = self._rates_of(number)
        for name in *own, *rates, *built_in:
            self._add_column(name)
        scores = {self._score_column(name): value for name, value in scores.items()}
        self._scores += [name for name in scores if name not in self._scores]
        self.last_measured = {**scores, **own}
        columns = self.columns
        row = self._rows[number] = dict.fromkeys(columns) | built_in | self.last_measured | dict(rates)
        if columns == before and number >= self.last_round:
            append_csv(self._path, columns, row)
        else:
            self._rows = {n: dict.fromkeys(columns) | dict(self._rates_of(n)) | old for n, old in self._rows.items()}
            self.write()
        self.last_round = max(self.last_round, number)

    def write(self) -> None:
        """Write the whole file anew."""
        write_csv(self._path, self.columns, self.rows)

    def _add_column(self, name: str) -> None:
        if name in METRICS or name in COSTS or name in self._added:
            return
        self._added.append(name)
        if name in self._scores:  # A plug-in may give its column first in a later round.
            renamed = self._scores[self._scores.index(name)] = self._score_column(name)
            for row in self._rows.values():
                row[renamed] = row.pop(name, None)

    def _score_column(self, name: str) -> str:
        while name in METRICS or name in COSTS or name in self._added:
            name = f"objective_{name}"
        return name
