"""Reads back what a run wrote beside its ledger. Nobody signed these files, and a live run may not have them yet."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from ..errors import InputError
from .folder import RunFolder
from .privacy_results import AttackResult

METRICS = (
    "round",
    "accuracy",
    "loss",
    "reported_training_accuracy",
    "reported_test_accuracy",
    "included",
    "excluded",
    "seconds",
)

COSTS = (
    "bytes_download",
    "bytes_upload",
    "seconds_download",
    "seconds_training",
    "seconds_upload",
    "seconds_aggregation",
    "seconds_evaluation",
)

Model = TypeVar("Model", bound=BaseModel)
Metrics = dict[int, dict[str, float | None]]


class Act(BaseModel):
    """One thing that an attack did."""

    round_id: int
    node_id: str
    action: str
    detail: str = ""


class AttackTruth(BaseModel):
    """An entry of truth.json."""

    name: str
    acts: list[Act]


class _Truth(BaseModel):
    attacks: list[AttackTruth]


class Summary(BaseModel):
    """The keys of summary.json that are read back."""

    status: str
    rounds: int = 0
    final_model: str | None = None
    accuracy: float | None = None
    loss: float | None = None
    #: The name of the objective's own metric, and its last value.
    metric: str = "accuracy"
    score: float | None = None
    higher_is_better: bool = True
    positive_class: str | None = None
    data_sha256: str | None = None
    ledger: str | None = None
    metrics: dict[str, float | None] = {}
    privacy: dict[str, Any] | None = None
    privacy_attacks: list[AttackResult] = []
    data_notes: list[str] = []
    warnings: list[str] = []
    error: str | None = None

    @model_validator(mode="after")
    def _fill_in_score(self) -> Self:
        """An earlier release wrote no score, and went by accuracy."""
        if "score" not in self.model_fields_set:
            self.score = self.accuracy
        return self


def format_number(value: float | None) -> str:
    """Format a metric of any scale: four decimals, or four digits where those would show too little or too much."""
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:.3e}"


def first_few(items: Sequence[str], shown: int = 5) -> str:
    """Join the first items of a list, and count the rest."""
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "")


def met_stop_rule(stop_reason: str | None) -> bool:
    """Whether `stop_at` or `stop_at_accuracy` ended a run with this `stop_reason`."""
    return stop_reason not in (None, "rounds")


def read_metrics(folder: RunFolder) -> Metrics:
    """Return the rows of metrics.csv by round, without a last line that is still being written.

    A run with `start_from` has a round 0.
    """
    if not folder.metrics.exists():
        return {}
    try:
        whole = folder.metrics.read_text(encoding="utf-8-sig").rpartition("\n")[0]
        rows = (
            {_unescaped(key): _number(cell) for key, cell in row.items()} for row in csv.DictReader(io.StringIO(whole))
        )
        return {int(row["round"] or 0): row for row in rows}
    except (ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        raise InputError(f"{folder.metrics} is not as the run wrote it: {error}") from None


def read_truth(folder: RunFolder) -> list[AttackTruth]:
    """Return the attacks in truth.json, or none if the run has not written it yet."""
    return _read(folder.truth, _Truth).attacks if folder.truth.exists() else []


def read_summary(folder: RunFolder) -> Summary | None:
    """Return summary.json, or None if the run has not written it yet."""
    return _read(folder.summary, Summary) if folder.summary.exists() else None


def _read(path: Path, model: type[Model]) -> Model:
    try:
        return model.model_validate(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"{path} is not as the run wrote it: {problem}") from None


def _unescaped(column: str) -> str:
    """Remove the quote that keeps a spreadsheet from running a column's name."""
    return column[1:] if column.startswith("'") and column[1:].lstrip(" ")[:1] in tuple("=+-@\t\r") else column


def _number(cell: str) -> float | None:
    return int(cell) if cell.isdecimal() else float(cell) if cell else None
