"""The report of a sweep: its tables, and curves with their spread over the seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..runs.folder import RunFolder
from ..runs.results import Metrics, format_number, met_stop_rule, read_metrics
from .pages import export_plots, write_page
from .plots import MAX_CURVES, Curve, Curves, Plot

MAX_PLOTS = 60


def write_sweep_page(
    folder: Path,
    keys: Sequence[str],
    metrics: Mapping[str, str],
    rows: Sequence[dict[str, Any]],
    tables: Sequence[Any],
    out: Path | None = None,
    export: Path | None = None,
) -> Path:
    """Write a sweep's page. `metrics` are those to plot, each with its title.

    `keys` are those that it varies, but for the seed. With several, each value of the first has its own plots.
    """
    panels: dict[str, dict[str, list[Metrics]]] = defaultdict(lambda: defaultdict(list))
    stopped: set[tuple[str, str]] = set()
    outer, inner = (keys[:1], keys[1:]) if len(keys) > 1 else ([], keys)
    for row in (row for row in rows if row["status"] == "completed"):
        panel, label = "".join(f", {key} {row[key]}" for key in outer), ", ".join(str(row[key]) for key in inner)
        panels[panel][label or "mean"].append(read_metrics(RunFolder(folder / row["run"])))
        if met_stop_rule(row["stop_reason"]):
            stopped.add((panel, label or "mean"))
    plots: list[Plot] = []
    for metric, name in metrics.items():
        for panel, groups in panels.items():
            curves = [_over_seeds(label, runs, metric, (panel, label) in stopped) for label, runs in groups.items()]
            curves = [curve for curve in curves if curve.values]
            for start in range(0, len(curves), MAX_CURVES):
                title = name + (f" by {', '.join(inner)}" if inner else "") + panel
                plots.append(Curves(f"curves-{len(plots) + 1}", title, curves[start : start + MAX_CURVES]))
    if export:
        export_plots(plots, export)
    has_page = {row["run"] for row in rows if not out and RunFolder(folder / row["run"]).report.exists()}
    return write_page(
        out or RunFolder(folder).report,
        "sweep.html",
        [],
        plots[:MAX_PLOTS],
        name=folder.resolve().name,
        more_plots=max(0, len(plots) - MAX_PLOTS),
        has_stopped=bool(stopped),
        tables=tables,
        rows=rows,
        own_metrics=list(dict.fromkeys(row["metric"] for row in rows if row["metric"])),
        format_number=format_number,
        pages={run: f"./{quote(run)}/report.html" for run in has_page},
    )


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
