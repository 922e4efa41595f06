"""Writes the files of a worst case: its tables as Markdown, LaTeX, CSV and JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...runs.folder import write_json
from ...runs.html_tables import html_table
from ...runs.spreadsheets import write_csv
from ..results import SweepResult, write_rows, write_tables
from ..tables import Labels, Row
from .figures import SUCCESS, Cell, Figures, Worst
from .study import Study
from .tables import attack_tables, left_out_tables, problem_tables, worst_tables

FORMAT = 1


@dataclass(frozen=True)
class WorstCaseResult(SweepResult):
    """The results of a worst case. `worst`, `by_attack` and `problems` are as worst_case.json holds them."""

    study: Study
    worst: list[Row]
    by_attack: list[Row]
    problems: list[Row]

    @property
    def left_out(self) -> list[Row]:
        return [one.model_dump() for one in self.study.left_out]

    @property
    def warned(self) -> list[Row]:
        warned = {run["run"] for run in self.problems}
        return [row for row in super().warned if row["run"] in warned]

    def as_json(self) -> dict[str, Any]:
        return {"folder": str(self.folder)} | self._stored()

    def _stored(self) -> dict[str, Any]:
        figures = {"worst": self.worst, "by_attack": self.by_attack, "problems": self.problems}
        return {"format": FORMAT} | self.study.as_json() | figures

    def _repr_html_(self) -> str:
        return "\n".join(html_table(table.header, table.rows, table.title) for table in self.tables)


def write_study_results(folder: Path, labels: Labels, rows: list[Row], study: Study) -> WorstCaseResult:
    """Write results.csv, table.md, table.tex, worst_case.csv, by_attack.csv and worst_case.json."""
    write_rows(folder, labels, rows)
    figures = Figures(folder, study, labels, rows)
    tables = [*worst_tables(figures), *left_out_tables(study), *problem_tables(figures)]
    write_tables(folder, [*tables, *attack_tables(figures)])
    worst = [_worst_row(one, study) for one in figures.worst.values()]
    by_attack = [_cell_row(cell, study) for cell in figures.cells.values()]
    for name, table in ("worst_case.csv", worst), ("by_attack.csv", by_attack):
        write_csv(folder / name, list({key: None for row in table for key in row}), table)
    result = WorstCaseResult(folder, rows, tables, study, worst, by_attack, figures.problems)
    write_json(folder / "worst_case.json", result._stored())
    return result


def _worst_row(worst: Worst, study: Study) -> Row:
    cell = worst.attacked
    row = {"rule": cell.rule, "skew": cell.skew, "metric": study.metric} | worst.clean.columns("no_attack")
    row |= {"worst_attack": cell.attack} | cell.score.columns("worst")
    if backdoored := worst.backdoored:
        row |= {"backdoor": backdoored.attack} | _successes(backdoored) | backdoored.score.columns("backdoor_score")
    return row


def _cell_row(cell: Cell, study: Study) -> Row:
    place = {"rule": cell.rule, "skew": cell.skew, "attack": cell.attack, "metric": study.metric}
    return place | cell.score.columns("score") | _successes(cell)


def _successes(cell: Cell) -> Row:
    return cell.success.columns(SUCCESS) | cell.floor.columns("backdoor_floor") if cell.success and cell.floor else {}
