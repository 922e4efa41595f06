"""Chooses the curves of one run, and keeps the global model's apart from what the clients claim of their own."""

import math
import statistics

from fedwitness.attacks.base import IDLE_ACTIONS
from fedwitness.fl_nodes.silo_scores import score_name

from ..plugins.files import public_name
from ..runs.results import COSTS, METRICS, Metrics, read_truth
from ..runs.timeline import Timeline
from .metric_names import CLASSIFIER_METRICS, is_classifier_metric, is_of_a_class, with_direction, with_positive
from .plots import MAX_CURVES, Curve, Curves, Plot, Span

_MAX_SPANS = 8
_GLOBAL = "the global model"


def run_plots(timeline: Timeline, metrics: Metrics, positive: str | None) -> list[Plot]:
    """Return a plot for each metric. `metrics` are the rows that the ledger backs, and `positive` the class."""
    spans, plots = _spans(timeline), list[Plot]()
    repaired = [
        one.number
        for one in timeline.rounds
        if one.closing_record and one.closing_record.record.task_id != one.global_record.record.task_id
    ]

    def add(name: str, title: str, quantity: str, *curves: Curve) -> None:
        if shown := [curve for curve in curves if curve.values]:
            if all(curve.is_context for curve in shown):
                title = f"{title} of the clients' own models, not of the global model"
            plots.append(Curves(name, title, shown, spans, repaired, quantity=quantity))

    def measured(column: str, label: str | None = None) -> Curve:
        values = {number: row.get(column) for number, row in metrics.items()}
        return Curve(
            label or column, {n: v if math.isfinite(v) else math.nan for n, v in values.items() if v is not None}
        )

    metric = score_name(timeline.task) if timeline.tasks else "accuracy"
    if metric not in ("accuracy", "loss"):
        title = with_direction(metric, timeline.task.higher_is_better)
        title = with_positive(title, positive if metric in CLASSIFIER_METRICS else None)
        add("score", title, metric, measured(metric, _GLOBAL), _reported_scores(timeline))
    claimed = _reported(timeline, "test_accuracy", "the clients' own models (mean of their claims)")
    add("accuracy", "Accuracy", "accuracy", measured("accuracy", _GLOBAL), claimed)
    claimed = _reported(timeline, "training_loss", "the clients' own training (mean of their claims)")
    add("loss", "Loss", "loss", measured("loss", _GLOBAL), claimed)

    columns = dict.fromkeys(column for row in metrics.values() for column in row)
    further = [column for column in columns if is_classifier_metric(column, columns) and column != metric]
    add("classifier", with_positive("Further metrics of the global model", positive), "score", *map(measured, further))
    others: dict[str, list[Curve]] = {}
    for column in (column for column in columns if column not in (*METRICS, *COSTS, metric, *further)):
        others.setdefault("class accuracy" if is_of_a_class(column) else column, []).append(measured(column))
    for n, (quantity, curves) in enumerate(others.items()):
        cut = f", the first {MAX_CURVES} of {len(curves)}" if len(curves) > MAX_CURVES else ""
        add(f"metric-{n + 1}", quantity + cut, quantity, *curves[:MAX_CURVES])
    return plots


def _reported(timeline: Timeline, field: str, label: str) -> Curve:
    closed = ((one.number, getattr(one.closing_record.record, field)) for one in timeline.rounds if one.closing_record)
    return Curve(label, {number: value for number, value in closed if value is not None}, is_context=True)


def _reported_scores(timeline: Timeline) -> Curve:
    """Take the median, since a mean of the clients' RMSEs or AUCs is not that of their samples together."""
    medians = {}
    for one in timeline.rounds:
        included = one.closing_record.record.included if one.closing_record else []
        reported = (one.models[client].record.test_score for client in included if client in one.models)
        if scores := [score for score in reported if score is not None]:
            medians[one.number] = statistics.median(scores)
    return Curve("the clients' own models (median of their claims)", medians, is_context=True)


def _spans(timeline: Timeline) -> list[Span]:
    """Return the rounds in which each attack really acted."""
    acted: dict[str, set[int]] = {}
    for attack in read_truth(timeline.folder):
        on_ledger = (act for act in attack.acts if 0 <= act.round_id <= len(timeline.rounds))
        if acts := [act for act in on_ledger if act.action not in IDLE_ACTIONS]:
            rounds, nodes = {act.round_id for act in acts} - {0}, {act.node_id for act in acts}
            # Data that was poisoned before round 1 acts whenever its client trains.
            poisoned = {act.node_id for act in acts if (act.round_id, act.action) == (0, "data")}
            rounds.update(one.number for one in timeline.rounds if poisoned.intersection([*one.models, *one.keys]))
            if not rounds:
                continue
            whom = min(nodes) if len(nodes) == 1 else f"{len(nodes)} clients"
            label = f"{public_name(attack.name)}, {whom}" if len(acted) < _MAX_SPANS else "others"
            acted.setdefault(label, set()).update(rounds)
    return [Span(label, sorted(rounds)) for label, rounds in acted.items()]
