"""The tables of a worst case, as text."""

from collections import defaultdict
from typing import Any

from ...reporting.metric_names import with_direction
from ...runs.results import first_few
from ..tables import Table, number_format
from .figures import NOT_RUN, SUCCESS, Figure, Figures
from .study import Study

_DETAIL = 140  # In characters. results.csv and worst_case.json have all of it.


def figure_text(figure: Figure | None, metric: str, *, with_spread: bool = True) -> str:
    """Return the mean, the deviation and a star for a caveat, or else the state."""
    if figure is None or figure.mean is None:
        return figure.state if figure else "-"
    form = number_format("accuracy" if metric == SUCCESS else metric, figure.mean)
    spread = f" ± {figure.deviation:{form}}" if with_spread and figure.deviation is not None else ""
    return f"{figure.mean:{form}}{spread}{'*' * figure.caveat}"


def terms(figures: Figures) -> str:
    """Say what all figures share."""
    study, seeds = figures.study, len(figures.labels["seed"])
    over = f"mean ± sample deviation over {seeds} seeds" if seeds > 1 else "one seed"
    return f"after round {study.rounds}, with {study.attackers} of {study.clients} clients attacking: {over}"


def worst_tables(figures: Figures) -> list[Table]:
    """Return the table of the worst scores and, if there are backdoors, that of their highest success."""
    study, metric = figures.study, figures.study.metric
    scores, backdoors = [], []
    for (rule, skew), worst in figures.worst.items():
        attacked = worst.attacked
        scores.append([skew, rule, *(figure_text(f, metric) for f in (worst.clean, attacked.score)), attacked.attack])
        if cell := worst.backdoored:
            successes = (figure_text(one, SUCCESS) for one in (cell.floor, cell.success))
            backdoors.append([skew, rule, *successes, cell.attack, figure_text(cell.score, metric)])
    title = f"Worst {with_direction(metric, study.higher_is_better)} {terms(figures)}"
    tables = [Table(title, ["skew", "rule", "no attack", "worst", "worst attack"], scores)]
    if backdoors:
        header = ["skew", "rule", "no attacker", "highest", "backdoor", f"{metric} under it"]
        tables.append(Table(f"Highest backdoor success {terms(figures)}", header, backdoors))
    return tables


def attack_tables(figures: Figures) -> list[Table]:
    """Return a table for each skew with every attack's score, and one with every backdoor's success."""
    rules, metric, tables = figures.labels["rule"], figures.study.metric, []
    for skew in figures.labels["skew"]:
        cells = {attack: [figures.cells[rule, skew, attack] for rule in rules] for attack in figures.labels["attack"]}
        scores = [[attack, *(figure_text(cell.score, metric) for cell in row)] for attack, row in cells.items()]
        tables.append(Table(f"{metric} under each attack, for {skew}, {terms(figures)}", ["attack", *rules], scores))
        successes = [
            [f"{attack}{note}", *(figure_text(getattr(cell, name), SUCCESS) for cell in cells[attack])]
            for attack in figures.backdoors
            for name, note in (("success", ""), ("floor", ", no attacker"))
        ]
        if successes:
            tables.append(Table(f"Backdoor success, for {skew}, {terms(figures)}", ["backdoor", *rules], successes))
    return tables


def left_out_tables(study: Study) -> list[Table]:
    """Return the table of the attacks and rules that were left out, if there are any."""
    names = defaultdict(list)
    for one in study.left_out:
        names[one.reason].append(" against ".join(filter(None, (one.attack, one.rule))))
    rows = [[", ".join(alike), reason] for reason, alike in names.items()]
    return [Table("Left out, and in no figure", ["attack or rule", "why"], rows)] if rows else []


def problem_tables(figures: Figures) -> list[Table]:
    """Return the table of the runs that are not plain measurements, if there are any. Alike ones share a row."""
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
    for run in figures.problems:
        is_due = run["problem"] == NOT_RUN
        groups[run["problem"], run["rule"], "" if is_due else run["attack"]].append(run)
    rows = []
    for (problem, rule, attack), runs in groups.items():
        skews = first_few(list(dict.fromkeys(run["skew"] for run in runs)), 3)
        rows.append([problem, rule, attack, skews, str(len(runs)), _cut(runs[0]["detail"])])
    title = "Problems. A figure with * rests on a run with a warning, or lacks a run or an attack that did not act"
    return [Table(title, ["problem", "rule", "attack", "skews", "runs", "what the first says"], rows)] if rows else []


def _cut(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _DETAIL else f"{line[:_DETAIL]}..."
