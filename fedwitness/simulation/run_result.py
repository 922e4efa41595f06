"""What `fedwitness.run` returns for a single run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..auditing.findings import AuditReport
from ..runs.html_tables import html_table
from ..runs.results import COSTS, Summary, format_number

# A notebook shows this many of the first rounds, and as many of the last.
_ROUNDS_AT_EACH_END = 10
_LEFT_TO_THE_FILE = (*COSTS, "reported_training_accuracy", "reported_test_accuracy")


@dataclass(frozen=True)
class RunResult:
    """A completed run. `summary` and `metrics` are what summary.json and metrics.csv hold.

    `audit` is the closing audit, which needs `report: true`. The result can be passed wherever its folder can.
    """

    folder: Path
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    audit: AuditReport | None

    @property
    def metric(self) -> str:
        """The name of the objective's own metric, such as `accuracy` or `rmse`."""
        return Summary.model_validate(self.summary).metric

    @property
    def score(self) -> float | None:
        """The final model's value of `metric`, or None if that is not a finite number."""
        return Summary.model_validate(self.summary).score

    @property
    def accuracy(self) -> float | None:
        """The final model's accuracy, or None under an objective that has none, such as regression."""
        return Summary.model_validate(self.summary).accuracy

    @property
    def final_model(self) -> str:
        """The final model's SHA-256."""
        return str(self.summary["final_model"])

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str:
        """Show the outcome and the rounds as tables in a notebook."""
        summary = Summary.model_validate(self.summary)
        outcome = [
            (summary.metric, format_number(summary.score)),
            *([("positive class", summary.positive_class)] if summary.positive_class is not None else []),
            ("rounds", str(summary.rounds)),
            ("audit", self.summary.get("verdict") or "not run"),
            ("folder", str(self.folder)),
            *(("warning", warning) for warning in summary.warnings),
        ]
        filled = (name for row in self.metrics for name, value in row.items() if value is not None)
        names = dict.fromkeys(["round", summary.metric, *filled])
        columns = [name for name in names if name not in _LEFT_TO_THE_FILE]
        rows = [[row.get(name) for name in columns] for row in self.metrics]
        if len(rows) > 2 * _ROUNDS_AT_EACH_END + 1:
            rows[_ROUNDS_AT_EACH_END:-_ROUNDS_AT_EACH_END] = [["…"] * len(columns)]
        return f"<div>{html_table((), outcome)}{html_table(columns, rows)}</div>"
