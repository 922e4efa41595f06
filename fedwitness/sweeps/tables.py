"""Mean and deviation over seeds, as tables in Markdown and LaTeX."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..reporting.metric_names import CLASSIFIER_METRICS
from ..runs.results import met_stop_rule

Row = dict[str, Any]
Labels = dict[str, list[Any]]

SEED_KEYS = ("seed", "random_seed")
_TITLES = {"rounds_run": "rounds run", "positive_class": "positive class"}
_RATES = ("_true_positive_rate", "_false_positive_rate")

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}", "\n": " "} | {c: f"\\{c}" for c in "&%$#_{}"}


@dataclass(frozen=True)
class Table:
    """A table of plain text, which each format escapes in its own way."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            return "| " + " | ".join(_as_markdown(cell) for cell in cells) + " |\n"

        rule = "|" + "---|" * len(self.header) + "\n"
        return f"{_as_markdown(self.title)}\n\n" + line(self.header) + rule + "".join(map(line, self.rows))

    def latex(self) -> str:
        def line(cells: list[str]) -> str:
            return " & ".join(map(_as_latex, cells)) + " \\\\\n"

        body = "".join(map(line, self.rows))
        rows = f"\\hline\n{line(self.header)}\\hline\n{body}\\hline\n"
        tabular = f"\\begin{{tabular}}{{{'l' * len(self.header)}}}\n{rows}\\end{{tabular}}\n"
        return f"\\begin{{table}}\n\\caption{{{_as_latex(self.title)}}}\n{tabular}\\end{{table}}\n"


def summarise(
    axes: dict[str, list[Any]],
    rows: list[dict[str, Any]],
    metrics: list[str],
    titles: Mapping[str, str] | None = None,
    *,
    title: str = "Results",
    as_grids: bool = True,
) -> list[Table]:
    """Tabulate the metrics over the seeds. `axes` holds each key's labels, and `titles` may rename metrics.

    With two keys besides the seed and `as_grids`, each metric gets a table of its own.
    """
    titles = {metric: metric for metric in metrics} | _TITLES | dict(titles or {})
    keys = [key for key in axes if key not in SEED_KEYS]
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for row in rows:
        groups[tuple(str(row[key]) for key in keys)].append(row)
    seeds = len(next(iter(groups.values())))
    over = f": mean ± sample deviation over {seeds} seeds" if seeds > 1 else ", for one seed"
    rules = [metric.removesuffix(_RATES[0]) for metric in metrics if metric.endswith(_RATES[0])]
    metrics = [metric for metric in metrics if metric not in {rule + rate for rule in rules for rate in _RATES}]
    positives = positive_classes(rows) if any(metric in CLASSIFIER_METRICS for metric in metrics) else []
    metrics += ["positive_class"] * (len(positives) > 1)
    positive = f". Positive class: {positives[0]}" if len(positives) == 1 and positives[0] is not None else ""
    stopped = any(met_stop_rule(row.get("stop_reason")) for row in rows)
    when = " after each run's own last round" if stopped else " after the last round"

    def grid_title(metric: str) -> str:
        if metric in _TITLES:
            return titles[metric] + over * (metric == "rounds_run")
        return f"{titles[metric]}{when}{over}{positive * (metric in CLASSIFIER_METRICS)}"

    if len(keys) == 2 and as_grids:
        down, across = ([str(label) for label in axes[key]] for key in keys)
        tables = [
            Table(
                grid_title(metric),
                [f"{keys[0]} / {keys[1]}", *across],
                [[a, *(_cell(groups[a, b], metric) for b in across)] for a in down],
            )
            for metric in metrics
        ]
    else:
        body = [[*labels, *(_cell(group, metric) for metric in metrics)] for labels, group in groups.items()]
        tables = [Table(f"{title}{when}{over}{positive}", [*keys, *(titles[m] for m in metrics)], body)]
    filtered = [
        [*labels, rule, *(_cell(group, rule + rate) for rate in _RATES)]
        for labels, group in groups.items()
        for rule in rules
        if any(rule + _RATES[0] in run for run in group)
    ]
    header = [*keys, "filter", "true positive rate", "false positive rate"]
    return [*tables, Table(f"Filters in all rounds together{over}", header, filtered)] if filtered else tables


def positive_classes(rows: list[dict[str, Any]]) -> list[str | None]:
    """Return the different positive classes of the completed runs. None stands for a run that names none."""
    return list(dict.fromkeys(row.get("positive_class") for row in rows if row["status"] == "completed"))


def _cell(runs: list[dict[str, Any]], metric: str) -> str:
    """Format the mean and deviation. A figure from fewer runs than were asked for says so."""
    values = [run[metric] for run in runs if run["status"] == "completed" and run.get(metric) is not None]
    if not values:
        return "-" if all(run["status"] == "completed" for run in runs) else "failed"
    if metric == "positive_class":
        return ", ".join(dict.fromkeys(values))
    if not all(map(math.isfinite, values)):
        return "not finite"
    form = number_format(metric, mean := statistics.fmean(values))
    spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    cell = f"{mean:{form}}{spread}" + (f" ({len(values)} of {len(runs)})" if len(values) < len(runs) else "")
    # Such a run never met its stop rule, so the mean understates the rounds that it takes to meet it.
    if metric == "rounds_run" and (unstopped := sum(run.get("stop_reason") == "rounds" for run in runs)):
        cell += f", {unstopped} ran to the limit" if len(runs) > 1 else ", the limit"
    return cell


def number_format(metric: str, mean: float) -> str:
    """Use three decimals, unless the metric is no share and those would show too little or too much of it."""
    if metric == "rounds_run":
        return ".1f"
    if not mean or "accuracy" in metric or metric.endswith("_rate") or metric in CLASSIFIER_METRICS:
        return ".3f"
    return f".{max(3, 2 - math.floor(math.log10(abs(mean))))}f" if 1e-4 <= abs(mean) < 1e7 else ".2e"


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _as_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)
