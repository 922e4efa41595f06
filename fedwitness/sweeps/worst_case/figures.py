"""Works out the figures of a worst case: the mean over the seeds first, and then the worst attack."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...runs.folder import RunFolder
from ...runs.results import read_metrics
from ..tables import Labels, Row
from .study import NO_ATTACK, Study

SUCCESS = "backdoor_success"
MEASURED, DIVERGED, FAILED, NOT_RUN = "measured", "diverged", "failed", "not run"
NEVER_ACTED, REFUSED, WARNING = "never acted", "refused", "warning"
# Any one run like this takes the place of a number, since it may have been the worst. The first comes first.
_DECISIVE = (DIVERGED, FAILED, NOT_RUN)
_IDLE_WARNING = re.compile(r"attacks\.\d+ \(.*?\) never acted: it changed nothing in this run\. ?")


@dataclass(frozen=True)
class Figure:
    """The mean and sample deviation over some seeds, if `state` is `measured`.

    It has a `caveat` if one of its runs gave a warning or was not counted.
    """

    state: str
    mean: float | None = None
    deviation: float | None = None
    seeds: int = 0
    caveat: bool = False

    def columns(self, name: str) -> dict[str, Any]:
        return {name: self.mean, **{f"{name}_{key}": value for key, value in vars(self).items() if key != "mean"}}


_UNMEASURED = Figure("not measured")


@dataclass(frozen=True)
class Cell:
    """One rule under one attack at one skew. A backdoor has its `success`, and as `floor` that with no attacker."""

    rule: str
    skew: str
    attack: str
    score: Figure
    success: Figure | None = None
    floor: Figure | None = None


@dataclass(frozen=True)
class Worst:
    """One rule at one skew: its score with no attack, and the cells with the worst score and the best backdoor."""

    clean: Figure
    attacked: Cell
    backdoored: Cell | None


@dataclass(frozen=True)
class _Run:
    row: Row
    state: str
    detail: str


class Figures:
    """The figures of the worst case in `folder`. `rows` are those of results.csv, and may be of unfinished runs."""

    def __init__(self, folder: Path, study: Study, labels: Labels, rows: Sequence[Row]) -> None:
        self.study, self.labels = study, labels
        runs = [_Run(row, *_outcome(RunFolder(folder / row["run"]), row, study.metric)) for row in rows]
        self._runs: dict[tuple[str, str, str], list[_Run]] = defaultdict(list)
        for run in runs:
            self._runs[run.row["rule"], run.row["skew"], run.row["attack"]].append(run)
        succeeding = {row["attack"] for row in rows if SUCCESS in row}
        self._measuring = [attack for attack in study.measuring if attack in succeeding]
        self.backdoors = [attack for attack in study.attacks if attack in succeeding]
        places = [(rule, skew) for skew in labels["skew"] for rule in labels["rule"]]
        self.cells = {(*place, attack): self._cell(*place, attack) for place in places for attack in labels["attack"]}
        self.worst = {place: self._worst(*place) for place in places}
        #: Each run that is not a plain measurement.
        self.problems = [
            {key: run.row[key] for key in ("run", *labels)}
            | {"problem": WARNING if run.state == MEASURED else run.state, "detail": run.detail}
            for run in runs
            if run.state != MEASURED or run.detail
        ]

    def _cell(self, rule: str, skew: str, attack: str) -> Cell:
        runs = self._runs[rule, skew, attack]
        cell = Cell(rule, skew, attack, _over_seeds(runs, self.study.metric))
        if attack not in self.backdoors:
            return cell
        return replace(cell, success=_over_seeds(runs, SUCCESS), floor=self._floor(rule, skew, attack))

    def _floor(self, rule: str, skew: str, attack: str) -> Figure:
        """A run's columns of one name are told apart only by their order, so all of them must be accounted for."""
        runs, columns = self._runs[rule, skew, NO_ATTACK], len(self._measuring)
        last = SUCCESS + "_next" * (columns - 1)
        if attack not in self._measuring or any(
            run.state == MEASURED and (last not in run.row or f"{last}_next" in run.row) for run in runs
        ):
            return _UNMEASURED
        return _over_seeds(runs, SUCCESS + "_next" * self._measuring.index(attack))

    def _worst(self, rule: str, skew: str) -> Worst:
        cells = [self.cells[rule, skew, attack] for attack in self.study.attacks]
        attacked = _worst_of(cells, "score", -1 if self.study.higher_is_better else 1)
        # A backdoor of which no run has completed has shown no success yet, and may still be the best.
        backdoors = [
            cell if cell.success else replace(cell, success=cell.score, floor=_UNMEASURED)
            for cell in cells
            if cell.success or (cell.attack in self.study.measuring and cell.score.state in _DECISIVE)
        ]
        backdoored = _worst_of(backdoors, "success", 1) if backdoors else None
        return Worst(self.cells[rule, skew, NO_ATTACK].score, attacked, backdoored)


def _outcome(run: RunFolder, row: Row, metric: str) -> tuple[str, str]:
    """Return a run's state, and what else there is to say of it."""
    if row["status"] != "completed":
        return (FAILED, row["error"] or "") if row["status"] == "failed" or row["error"] else (NOT_RUN, "")
    warnings = _IDLE_WARNING.sub("", row["warnings"]).strip()
    if row["loss"] is None or row.get(metric) is None:  # A summary holds no NaN, and a learner may give no loss.
        last = [{}, *read_metrics(run).values()][-1]
        if names := [name for name in ("loss", metric) if not math.isfinite(last.get(name) or 0)]:
            return DIVERGED, f"The final model's {names[0]} is not finite. {warnings}".strip()
        if row.get(metric) is None:
            return FAILED, f"It gave no {metric}."
    if row["attack"] != NO_ATTACK:
        try:
            idle = [one["name"] for one in json.loads(run.truth.read_bytes())["attacks"] if not one["acted"]]
        except (OSError, ValueError, KeyError, TypeError):
            return FAILED, "Its truth.json is missing or damaged. Delete the run's folder, and resume."
        if idle:
            return NEVER_ACTED, f"{Path(idle[0]).name} changed nothing. {warnings}".strip()
    return MEASURED, warnings


def _over_seeds(runs: list[_Run], column: str) -> Figure:
    if state := next((state for state in _DECISIVE if any(run.state == state for run in runs)), None):
        return Figure(state)
    if not (counted := [run for run in runs if run.state == MEASURED]):
        return Figure(NEVER_ACTED if runs else REFUSED)
    if not (values := [run.row[column] for run in counted if run.row.get(column) is not None]):
        return _UNMEASURED
    deviation = statistics.stdev(values) if len(values) > 1 else None
    caveat = len(values) < len(runs) or any(run.detail for run in runs)
    return Figure(MEASURED, statistics.fmean(values), deviation, len(values), caveat)


def _worst_of(cells: list[Cell], name: str, sign: int) -> Cell:
    """Return the first cell whose figure `name`, times `sign`, is highest. It takes on the caveats of all."""

    def badness(cell: Cell) -> tuple[int, float]:
        if (figure := getattr(cell, name)).state in _DECISIVE:
            return 2, -_DECISIVE.index(figure.state)
        return (0, 0) if figure.mean is None else (1, sign * figure.mean)

    figure: Figure = getattr(worst := max(cells, key=badness), name)
    caveat = figure.mean is not None and any((one := getattr(c, name)).caveat or one.mean is None for c in cells)
    changes: dict[str, Any] = {name: replace(figure, caveat=caveat)}
    return replace(worst, **changes)
