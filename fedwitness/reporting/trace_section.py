"""The section of a run's page that shows a trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.patches import Patch

from ..runs.spreadsheets import write_csv
from ..runs.trace_report import NodeRow, RoundRow, TraceReport
from .plots import Plot

_SHOWN_ROWS = 12
_ACCUSED, _OTHERS = "#d55e00", "#0072b2"

#: A row, with the left edge and the width of its bar in percent.
Bar = tuple[NodeRow, float, float]


@dataclass(frozen=True)
class RoundBars(Plot):
    """Each round's contribution, with that of the accused apart."""

    rows: Sequence[RoundRow]
    noun: str
    has_accused: bool

    def draw(self, axes: Any) -> list[Any]:
        rounds, whole, _, accused = np.array(self.rows).T
        others, width = whole - accused, 0.8 if len(rounds) <= 100 else 1.0
        axes.bar(rounds, others, width, np.where(others * accused > 0, accused, 0), color=_OTHERS)
        handles = [Patch(color=_OTHERS, label=f"{'the other' if self.has_accused else 'all'} {self.noun}s")]
        if self.has_accused:
            axes.bar(rounds, accused, width, color=_ACCUSED)
            handles.insert(0, Patch(color=_ACCUSED, label="the accused"))
        axes.use_sticky_edges = False
        axes.axhline(0, color="#444", linewidth=0.8)
        axes.set_xlim(0.4, len(rounds) + 0.6)
        axes.grid(axis="y", alpha=0.25)
        return handles


@dataclass(frozen=True)
class TraceSection:
    """A trace, with the rows that the page shows `first`, and the `others` that it folds away."""

    report: TraceReport
    first: list[Bar]
    others: list[Bar]
    plot: RoundBars

    @classmethod
    def of(cls, report: TraceReport) -> "TraceSection":
        low, high = min([0.0, *report.contributions.values()]), max([0.0, *report.contributions.values()])
        scale = 100 / ((high - low) or 1)
        bars = [
            (row, round((min(row.contribution, 0) - low) * scale, 1), round(abs(row.contribution) * scale, 1))
            for row in report.node_rows
        ]
        cut = len(bars) if len(bars) <= 2 * _SHOWN_ROWS else len(report.accused) + _SHOWN_ROWS
        title = "Push towards the mistake (above 0), and away from it (below 0)"
        plot = RoundBars("trace", title, report.round_rows, report.noun, bool(report.accused), quantity="contribution")
        return cls(report, bars[:cut], bars[cut:], plot)

    def export_tables(self, folder: Path) -> None:
        write_csv(folder / "trace.csv", NodeRow._fields, (row._asdict() for row in self.report.node_rows))
        write_csv(folder / "trace-rounds.csv", RoundRow._fields, (row._asdict() for row in self.report.round_rows))
