"""Picks from a run's unsigned files the figures that are about rounds on its verified ledger."""

import math
from dataclasses import dataclass
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.silo_scores import score_name

from ..runs.results import COSTS, METRICS, Metrics, Summary
from ..runs.timeline import Timeline
from .metric_names import own_metric_first

# These cover the whole run in a summary, and one round in a row.
_RATES = ("_true_positive_rate", "_false_positive_rate")


@dataclass(frozen=True)
class Figures:
    """The figures that a page may show.

    `last` are those after round `round_id`. `left_out` says what the ledger does not back, if anything.
    """

    metrics: Metrics
    round_id: int
    last: dict[str, float | None]
    privacy: dict[str, Any] | None
    left_out: str


def backed_figures(timeline: Timeline, summary: Summary | None, metrics: Metrics) -> Figures:
    """Keep the rows of metrics.csv, and the result in summary.json, that agree with the ledger."""
    if timeline.tasks and timeline.task.score_every:
        return _scored_at_silos(timeline, summary)
    rows = {number: row for number, row in metrics.items() if _backs_row(timeline, number, row)}
    unbacked = [f"{len(metrics) - len(rows)} of the {len(metrics)} rounds in metrics.csv"] * (len(rows) < len(metrics))
    if summary and _backs_summary(timeline, summary):
        round_id, privacy = summary.rounds, summary.privacy
        last = {"accuracy": summary.accuracy, "loss": summary.loss, **summary.metrics, summary.metric: summary.score}
    else:
        unbacked += [f"the result of round {summary.rounds} in summary.json"] if summary else []
        round_id, privacy = max(rows, default=0), None
        last = {name: value for name, value in rows.get(round_id, {}).items() if _is_of_the_model(name)}
    left_out = f"The verified ledger does not back {' or '.join(unbacked)}. Those figures are left out."
    last = own_metric_first(timeline.task.metric, last) if round_id else {}
    return Figures(rows, round_id, last, privacy, left_out if unbacked else "")


def _scored_at_silos(timeline: Timeline, summary: Summary | None) -> Figures:
    """Take the model's figures from the ledger itself, where the server signs what the silos' scores add up to."""
    closings = ((one.number, one.closing_record.record) for one in timeline.rounds if one.closing_record)
    rows = {number: dict(closing.silo_score.figures) for number, closing in closings if closing.silo_score}
    round_id = max(rows, default=0)
    last = own_metric_first(score_name(timeline.task), rows[round_id]) if rows else {}
    closing = summary and _closing(timeline, summary.rounds)
    privacy = summary.privacy if summary and closing and closing.sha256 == summary.final_model else None
    return Figures(rows, round_id, last, privacy, "")


def signed_result(timeline: Timeline) -> dict[str, float | None]:
    """Return the final model's figures as the server signed them, if the task is finished."""
    finish = _finish(timeline, timeline.closed) if timeline.tasks else None
    return own_metric_first(timeline.task.metric, _signed_result(timeline, finish)) if finish else {}


def _backs_row(timeline: Timeline, number: int, row: dict[str, float | None]) -> bool:
    """Whether a row agrees with the record that closed its round. That tells it from another history's."""
    if number == 0:  # The score of the model that the task started from.
        return bool(timeline.rounds and timeline.task.start_from)
    if not (closing := _closing(timeline, number)):
        return False
    signed = {
        "reported_training_accuracy": closing.training_accuracy,
        "reported_test_accuracy": closing.test_accuracy,
        "included": len(closing.included),
    }
    if finish := _finish(timeline, number):
        signed |= _signed_result(timeline, finish)
    return all(_agrees(row.get(name), value) for name, value in signed.items())


def _backs_summary(timeline: Timeline, summary: Summary) -> bool:
    if not summary.rounds:
        return True
    closing, finish = _closing(timeline, summary.rounds), _finish(timeline, summary.rounds)
    is_its_model = closing is not None and closing.sha256 == summary.final_model
    stated = {"accuracy": summary.accuracy, summary.metric: summary.score}
    signed = _signed_result(timeline, finish) if finish else {}
    return is_its_model and all(_agrees(stated.get(name), value) for name, value in signed.items())


def _signed_result(timeline: Timeline, finish: records.Finish) -> dict[str, float | None]:
    return {"accuracy": finish.accuracy} | ({} if finish.score is None else {timeline.task.metric: finish.score})


def _agrees(stated: float | None, signed: float | None) -> bool:
    """Compare loosely, since a spreadsheet that saves the file may round it."""
    return stated is None or (signed is not None and math.isclose(stated, signed, rel_tol=1e-6, abs_tol=1e-6))


def _closing(timeline: Timeline, number: int) -> records.GlobalModel | None:
    closing = timeline.round(number).closing_record if 1 <= number <= timeline.closed else None
    return closing.record if closing else None


def _finish(timeline: Timeline, number: int) -> records.Finish | None:
    """Return the record in which the server signed the result of that round, if it was the last."""
    if number != timeline.closed or timeline.task.task_id not in timeline.finished:
        return None
    newest_first = (entry.record for entry in reversed(timeline.entries))
    return next(r for r in newest_first if isinstance(r, records.Finish) and r.task_id == timeline.task.task_id)


def _is_of_the_model(column: str) -> bool:
    return column in ("accuracy", "loss") or not (column in (*METRICS, *COSTS, "rerouted") or column.endswith(_RATES))
