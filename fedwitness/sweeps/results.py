"""Collects the results of a sweep's runs into results.csv, its tables and its page."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..reporting.metric_names import CLASSIFIER_METRICS, is_classifier_metric, with_direction, with_positive
from ..runs.folder import RunFolder
from ..runs.html_tables import html_table
from ..runs.privacy_results import privacy_columns
from ..runs.results import met_stop_rule
from ..runs.spreadsheets import write_csv
from .attack_names import Entry, describe_attacks, key_title
from .tables import SEED_KEYS, Labels, Row, Table, positive_classes, summarise
from .worst_case.study import Study

_FACTS = ("status", "rounds", "accuracy", "loss", "final_model", "verdict", "seconds", "metric", "higher_is_better")
_LATER_FACTS = ("rounds_run", "stop_reason", "positive_class", "proofs", "suspicions", "suspected")
_NOTES = ("warnings", "error")


@dataclass(frozen=True)
class SweepResult:
    """The results of a sweep. `rows` are those of results.csv. A notebook shows its `tables`."""

    folder: Path
    rows: list[Row]
    tables: list[Table]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] != "completed"]

    @property
    def warned(self) -> list[Row]:
        return [row for row in self.rows if row["warnings"]]

    def as_json(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "runs": self.rows}

    def _repr_html_(self) -> str:
        failures = [[row["run"], row["status"], row["error"] or ""] for row in self.failed]
        title = f"{len(failures)} of {len(self.rows)} runs did not complete"
        tables = [*self.tables, *([Table(title, ["run", "status", "error"], failures)] if failures else [])]
        return "\n".join(html_table(table.header, table.rows, table.title) for table in tables)


def read_row(folder: Path, run: str, choice: dict[str, Any], error: str | None) -> Row:
    """Return a run's row of results.csv. Each metric has a column of its own name, and `metric` names the main one."""
    summary: dict[str, Any] = {"status": "failed" if error else "not run"}
    with suppress(OSError, ValueError):
        summary = json.loads((folder / run / "summary.json").read_bytes())
    figures: Row = dict.fromkeys([*_FACTS, *_LATER_FACTS]) | {"status": summary["status"]}
    if summary["status"] == "completed":  # Figures of a run that stopped early must not pass for results.
        if "metric" not in summary:
            summary = _upgraded(summary)
        own = {summary["metric"]: summary["score"]}
        facts = {name: summary.get(name) for name in (*_FACTS, *_LATER_FACTS)}
        facts["rounds_run"] = facts["rounds"]  # In a sweep over `rounds`, that column holds the limit.
        if found := summary.get("findings"):  # Empty cells, and not zeros, for a run that was not counted.
            facts |= found | {"suspected": " ".join(found["suspected"])}
        figures = facts | own | summary.get("metrics", {}) | privacy_columns(summary) | facts | own
        if summary["privacy"]:
            figures["epsilon"] = summary["privacy"]["epsilon"]
    notes = {"warnings": " ".join(summary.get("warnings", [])), "error": error or summary.get("error")}
    return {"run": run} | choice | {key: value for key, value in (figures | notes).items() if key not in choice}


def _upgraded(summary: dict[str, Any]) -> dict[str, Any]:
    """Fill in a summary of release 0.1.0, which went by accuracy, and in which any `auc` or `f1` is the user's own."""
    metrics = summary.get("metrics", {})
    metrics |= {f"objective_{name}": None for name in CLASSIFIER_METRICS if name in metrics}
    return summary | {"metric": "accuracy", "higher_is_better": True, "score": summary["accuracy"], "metrics": metrics}


def write_results(folder: Path, labels: Labels, rows: list[Row]) -> SweepResult:
    """Write results.csv, table.md and table.tex."""
    write_rows(folder, labels, rows)
    write_tables(folder, tables := _tables(labels, rows))
    return SweepResult(folder, rows, tables)


def write_rows(folder: Path, labels: Labels, rows: list[Row]) -> None:
    """Write results.csv."""
    fixed = dict.fromkeys(["run", *labels, *_FACTS])
    write_csv(folder / "results.csv", [*fixed, *_further_metrics(labels, rows), *_LATER_FACTS, *_NOTES], rows)


def write_tables(folder: Path, tables: list[Table]) -> None:
    """Write table.md and table.tex."""
    (folder / "table.md").write_text("\n".join(table.markdown() for table in tables), encoding="utf-8")
    (folder / "table.tex").write_text("\n".join(table.latex() for table in tables), encoding="utf-8")


def write_page(
    folder: Path,
    labels: Labels,
    rows: list[Row],
    out: Path | None = None,
    export: Path | None = None,
    attacks: Sequence[Sequence[Entry]] = (),
    study: Study | None = None,
) -> Path:
    """Write the sweep's report.html. `attacks` are each run's, and a worst case has a `study`."""
    from ..reporting import pages

    linked = [row["run"] for row in rows if not out and RunFolder(folder / row["run"]).report.exists()]
    values = page_values(folder, labels, rows, attacks, linked, export, study)
    return pages.write_page(out or RunFolder(folder).report, **values)


def page_values(
    folder: Path,
    labels: Labels,
    rows: list[Row],
    attacks: Sequence[Sequence[Entry]],
    linked: Collection[str],
    export: Path | None = None,
    study: Study | None = None,
) -> dict[str, Any]:
    """Return the arguments of `pages.write_page` for a page that links to the runs in `linked`."""
    from ..reporting.sweep_page import sweep_values
    from .worst_case.page import study_values

    if study:
        return study_values(folder, labels, rows, study, linked, export)
    names = {key: key_title(key, attacks) for key in labels}
    labels = {names[key]: values for key, values in labels.items()}
    rows = [{names.get(key, key): value for key, value in row.items()} for row in rows]
    tables, titles = _tables(labels, rows), _main_metrics(labels, rows)
    if further := [name for name in _further_metrics(labels, rows) if name not in titles and _is_measured(name, rows)]:
        tables += summarise(labels, rows, further, title="Further metrics of the classifiers", as_grids=False)
    # Each objective has a loss of its own kind, so theirs are not compared.
    if "loss" not in titles and not any(key.partition(".")[0] == "objective" for key in labels):
        titles = dict([*(listed := list(titles.items()))[:1], ("loss", "loss"), *listed[1:]])
    if len(positives := positive_classes(rows)) == 1:
        titles |= {name: with_positive(titles[name], positives[0]) for name in titles if name in CLASSIFIER_METRICS}
    keys, seeds = ([key for key in labels if (key in SEED_KEYS) == is_seed] for is_seed in (False, True))
    return sweep_values(folder, keys, seeds, titles, rows, tables, describe_attacks(attacks), linked, export)


def _tables(labels: Labels, rows: list[Row]) -> list[Table]:
    titles = _main_metrics(labels, rows)
    has_rounds = any(met_stop_rule(row["stop_reason"]) for row in rows)
    return summarise(labels, rows, [*titles, *["rounds_run"] * has_rounds], titles)


def _main_metrics(labels: Labels, rows: list[Row]) -> dict[str, str]:
    """Return the metrics that get a table and a plot, each with its title. The objectives' own come first."""
    done = [row for row in rows if row["status"] == "completed"]
    own = {
        row["metric"]: with_direction(row["metric"], row["higher_is_better"]) for row in done if row["metric"] in row
    }
    others = ["accuracy"] if _is_measured("accuracy", rows) or not own else []
    further = _further_metrics(labels, rows)
    others += [name for name in further if not is_classifier_metric(name, further)]
    return own | {name: name for name in others if name not in own}


def _further_metrics(labels: Labels, rows: list[Row]) -> list[str]:
    """Return the columns beyond those that every sweep has."""
    fixed = {"run", *labels, *_FACTS, *_LATER_FACTS, *_NOTES}
    return list(dict.fromkeys(key for row in rows for key in row if key not in fixed))


def _is_measured(metric: str, rows: list[Row]) -> bool:
    return any(row.get(metric) is not None for row in rows)
