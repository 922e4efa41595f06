"""The report of a sweep: its tables, and curves with their spread over the seeds."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..runs.folder import RunFolder
from ..runs.results import Metrics, first_few, format_number, met_stop_rule, read_metrics
from .plots import MAX_CURVES, Curve, Curves, Plot, export_plots

MAX_PLOTS = 60

Row = Mapping[str, Any]


def sweep_values(
    folder: Path,
    keys: Sequence[str],
    seed_keys: Sequence[str],
    metrics: Mapping[str, str],
    rows: Sequence[Row],
    tables: Sequence[Any],
    attacks: Sequence[tuple[str, str]],
    linked: Collection[str],
    export: Path | None,
) -> dict[str, Any]:
    """Return the arguments of `pages.write_page` for a sweep. With `export`, write all its plots there.

    `keys` are those that it varies, but for `seed_keys`. `metrics` are those to plot, each with its title. `attacks`
    are (name, description), and `linked` the runs that have a page.
    """
    plots = _plots(folder, keys, metrics, rows)
    if export:
        export_plots(plots, export)
    counted = [row for row in rows if row["suspicions"] is not None]
    suspects = Counter(node for row in counted for node in row["suspected"].split())
    return run_list_values(folder, [*keys, *seed_keys], rows, linked) | {
        "template": "sweep.html",
        "plots": plots[:MAX_PLOTS],
        "more_plots": max(0, len(plots) - MAX_PLOTS),
        "has_stopped": any(met_stop_rule(row["stop_reason"]) for row in rows),
        "shows_audits": True,
        "attacks": attacks,
        "tables": tables,
        "counted": counted,
        "suspects": first_few([f"{node} in {n} run{'s' * (n > 1)}" for node, n in suspects.most_common()], 8),
    }


def run_list_values(folder: Path, keys: Sequence[str], rows: Sequence[Row], linked: Collection[str]) -> dict[str, Any]:
    """Return the arguments that every sweep's page has: its name and its list of runs."""
    return {
        "scripts": [],
        "name": folder.resolve().name,
        "keys": keys,
        "rows": rows,
        "own_metrics": list(dict.fromkeys(row["metric"] for row in rows if row["metric"])),
        "format_number": format_number,
        "first_few": first_few,
        "pages": {run: f"./{quote(run)}/report.html" for run in linked},
    }


def _plots(folder: Path, keys: Sequence[str], metrics: Mapping[str, str], rows: Sequence[Row]) -> list[Plot]:
    """Plot each metric. With several keys, each value of the first has its own plots."""
    outer, inner = (keys[:1], keys[1:]) if len(keys) > 1 else ([], keys)
    # Numbered over all planned runs, so a series keeps its colour where another has failed or lacks the metric.
    styles: dict[str, int] = {}
    panels: dict[str, dict[str, list[Metrics]]] = defaultdict(lambda: defaultdict(list))
    stopped: set[tuple[str, str]] = set()
    for row in rows:
        panel = "".join(f", for {key} = {row[key]}" for key in outer)
        styles.setdefault(label := ", ".join(str(row[key]) for key in inner) or "mean", len(styles))
        if row["status"] == "completed":
            panels[panel][label].append(read_metrics(RunFolder(folder / row["run"])))
            if met_stop_rule(row["stop_reason"]):
                stopped.add((panel, label))
    plots: list[Plot] = []
    for metric, name in metrics.items():
        for panel, groups in panels.items():
            batches: dict[int, list[Curve]] = defaultdict(list)
            for label in sorted(groups, key=styles.__getitem__):
                if (curve := _over_seeds(label, groups[label], metric, (panel, label) in stopped)).values:
                    batches[styles[label] // MAX_CURVES].append(replace(curve, style=styles[label] % MAX_CURVES))
            title = name + (f" by {', '.join(inner)}" if inner else "") + panel
            for curves in batches.values():
                plots.append(Curves(f"curves-{len(plots) + 1}", title, curves, quantity=metric))
    return plots


def _over_seeds(label: str, runs: list[Metrics], metric: str, has_stopped: bool = False) -> Curve:
    """Average a metric over the runs, in the rounds that all have: a mean over changing runs would jump.

    If a stop rule ended a run, the curve says so, and the runs that went on are drawn one by one.
    """
    means, spread = {}, {}
    for number in runs[0]:
        values = [value for run in runs if (value := run.get(number, {}).get(metric)) is not None]
        if len(values) == len(runs):
            is_finite = all(map(math.isfinite, values))
            means[number] = statistics.fmean(values) if is_finite else math.nan
            spread[number] = statistics.stdev(values) if is_finite and len(values) > 1 else 0
    first_end, last_end = (end(max(run, default=0) for run in runs) for end in (min, max))
    tails = [
        {number: value for number, row in run.items() if number >= first_end and (value := row.get(metric)) is not None}
        for run in runs
    ]
    ends = f"round {first_end}" if first_end == last_end else f"rounds {first_end} to {last_end}"
    note = f", stopped in {ends}" if has_stopped else ""
    return Curve(f"{label} (n={len(runs)})", means, spread, [tail for tail in tails if len(tail) > 1], note)
