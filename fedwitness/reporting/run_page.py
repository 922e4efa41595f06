"""The report of one run."""

import base64
import math
import statistics
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from fedwitness.attacks.base import IDLE_ACTIONS
from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed

from ..auditing.findings import AuditReport
from ..errors import FedwitnessError
from ..plugins.files import public_name
from ..runs.results import COSTS, METRICS, Metrics, Summary, format_number, read_metrics, read_summary, read_truth
from ..runs.secure_rounds import (
    GroupRound,
    describe_phase,
    describe_rounding,
    describe_terms,
    group_members,
    group_rounds,
    rounding_error,
)
from ..runs.spreadsheets import write_csv
from ..runs.timeline import Timeline
from ..runs.trace_report import TraceReport
from ..runs.witness_records import describe_witnessing
from ..settings.yaml_text import read_yaml_file
from .figures import Figures, backed_figures, signed_result
from .metric_names import CLASSIFIER_METRICS, is_classifier_metric, listed_settings, with_direction, with_positive
from .pages import embedded, export_plots, write_page
from .participation import LINK_COLUMNS, STATES, Cell, grid_cells, links
from .plots import MAX_CURVES, Curve, Curves, Grid, Plot, Span
from .privacy_section import budget_section, privacy_section
from .trace_section import TraceSection

_MAX_SPANS = 8
_MAX_PLOTS = 14
_WITH_FILE = (records.ModelRecord, records.Masked, records.SumRequest)


def write_run_page(
    timeline: Timeline,
    audit: AuditReport,
    out: Path | None = None,
    export: Path | None = None,
    trace: TraceReport | None = None,
) -> Path:
    """Write a run's report.html. With `export`, also write its plots and tables into that folder."""
    folder, summary = timeline.folder, read_summary(timeline.folder)
    figures = backed_figures(timeline, summary, read_metrics(folder))
    positive = summary.positive_class if summary else None
    plots = _plots(timeline, figures.metrics, positive)
    cells, traffic = list(grid_cells(timeline, audit)), links(timeline)
    (main, further, classes), metric = _head(timeline, figures), _own_metric(timeline)
    is_evidence, terms = folder.evidence_manifest.is_file(), timeline.task.secure if timeline.tasks else None
    if is_evidence and not main:
        main = {f"{name}, as the server signed": format_number(v) for name, v in signed_result(timeline).items()}
    if budget := budget_section(timeline) if is_evidence else None:
        main["ε, as declared"] = budget.epsilon
    groups = [_group_row(group) for one in timeline.rounds for group in group_rounds(timeline.task, one)]
    by_accuracy = metric == "accuracy" or terms is not None  # No other score is summed.
    encoding = timeline.task.model.encoding if timeline.tasks else None
    is_binary = bool(encoding and encoding.classes == 2 and timeline.task.targets == "classes")
    if further and is_binary:
        further = {"positive class": "-" if positive is None else positive} | further
    clients = records.in_node_order({*timeline.clients, *(cell.client for cell in cells)})
    rows, states = {client: n for n, client in enumerate(clients)}, {state: n for n, state in enumerate(STATES)}
    traced = TraceSection.of(trace) if trace else None
    trace_plots = [traced.plot] if traced else []
    if export:
        places = [(cell.round, rows[cell.client], states[cell.state]) for cell in cells]
        marked = [(cell.round, rows[cell.client]) for cell in cells if cell.suspected]
        grid = [Grid("grid", "Clients by round", clients, places, list(STATES.items()), marked)] if cells else []
        export_plots([*plots, *trace_plots, *grid], export)
        write_csv(export / "grid.csv", [column.name for column in fields(Cell)], map(asdict, cells))
        write_csv(export / "traffic.csv", LINK_COLUMNS, traffic)
        if groups:
            write_csv(export / "sums.csv", list(groups[0]), groups)
        if traced:
            traced.export_tables(export)
    findings = sorted([*audit.findings, *audit.unchecked, *audit.notes], key=lambda finding: finding.kind != "proof")
    data = {
        "clients": clients,
        "server": timeline.task.node_id if timeline.tasks else None,
        "tasks": list(timeline.tasks),
        "taskOfRound": [one.global_record.record.task_id for one in timeline.rounds],
        "states": list(STATES.items()),
        "cells": [
            [s.round, rows[s.client], states[s.state], *((s.reason, s.suspected) if s.reason or s.suspected else ())]
            for s in cells
        ],
        "findings": list(map(asdict, findings)),
        "records": [_row(signed, by_accuracy) for signed in timeline.entries],
        "digests": _digests(timeline),
        "sums": [list(group.values()) for group in groups],
        "groups": {client: name for name, members in group_members(timeline).items() for client in members}
        if terms and terms.groups > 1
        else {},
        "links": [list(link.values()) for link in traffic],
    }
    # Averages over many classes say little more than the accuracy's curve, and a plot takes time to draw.
    if metric == "accuracy" and not (encoding and encoding.classes == 2):
        plots = [plot for plot in plots if plot.name != "classifier"]
    return write_page(
        out or folder.report,
        "run.html",
        ["tables.js", "grid.js"],
        plots[:_MAX_PLOTS],
        name=folder.path.resolve().name,
        audit=audit,
        tally=Counter(finding.kind for finding in findings),
        summary=summary,
        figures=[*main.items(), *_counts(timeline, audit, cells).items()],
        further=further,
        classes=classes,
        score_columns=["train", "test"] if by_accuracy else [f"{metric} before", f"{metric} after"],
        is_evidence=is_evidence,
        is_secure=terms is not None,
        has_reported_figures=_has_reported_figures(timeline),
        has_frozen=bool(timeline.tasks and timeline.task.model.frozen),
        has_unavailable=any(cell.state == "unavailable" for cell in cells),
        left_out=figures.left_out,
        more_plots=max(0, len(plots) - _MAX_PLOTS),
        facts=_facts(timeline, summary),
        budget=budget,
        privacy=privacy_section(folder, summary),
        trace=traced,
        trace_plots=embedded(trace_plots),
        data=data,
    )


def _own_metric(timeline: Timeline) -> str:
    return timeline.task.metric if timeline.tasks else "accuracy"


def _has_reported_figures(timeline: Timeline) -> bool:
    """Whether any round has the clients' mean accuracy or loss. Under `dp-sgd` they publish none."""
    closings = (one.closing_record.record for one in timeline.rounds if one.closing_record)
    return any(record.test_accuracy is not None or record.training_loss is not None for record in closings)


def _plots(timeline: Timeline, metrics: Metrics, positive: str | None) -> list[Plot]:
    def measured(column: str, label: str | None = None) -> Curve:
        values = {number: row.get(column) for number, row in metrics.items()}
        return Curve(
            label or column, {n: v if math.isfinite(v) else math.nan for n, v in values.items() if v is not None}
        )

    def reported(name: str, label: str) -> Curve:
        closed = (
            (one.number, getattr(one.closing_record.record, name)) for one in timeline.rounds if one.closing_record
        )
        return Curve(label, {number: value for number, value in closed if value is not None})

    groups, metric = {}, _own_metric(timeline)
    if metric not in ("accuracy", "loss"):
        title = with_direction(metric, timeline.task.higher_is_better)
        title = with_positive(title, positive if metric in CLASSIFIER_METRICS else None)
        groups["score", title] = [measured(metric, "global model, by the server"), _reported_scores(timeline)]
    groups |= {
        ("accuracy", "Accuracy"): [
            measured("accuracy", "global model, by the server"),
            reported("test_accuracy", "local models, as the clients report"),
        ],
        ("loss", "Loss"): [
            measured("loss", "global model, by the server"),
            reported("training_loss", "in training, as the clients report"),
        ],
    }
    others: dict[str, list[Curve]] = {}
    for column in (columns := next(iter(metrics.values()), {})):
        if is_classifier_metric(column, columns) and column != metric:
            title = with_positive("Further metrics of the global model", positive)
            groups.setdefault(("classifier", title), []).append(measured(column))
        elif column not in (*METRICS, *COSTS, metric):
            others.setdefault("class accuracy" if _is_of_a_class(column) else column, []).append(measured(column))
    for n, (title, curves) in enumerate(others.items()):
        cut = f", the first {MAX_CURVES} of {len(curves)}" if len(curves) > MAX_CURVES else ""
        groups[f"metric-{n + 1}", title + cut] = curves[:MAX_CURVES]
    spans = _spans(timeline)
    repaired = [
        one.number
        for one in timeline.rounds
        if one.closing_record and one.closing_record.record.task_id != one.global_record.record.task_id
    ]
    return [
        Curves(name, title, shown, spans, repaired)
        for (name, title), curves in groups.items()
        if (shown := [curve for curve in curves if curve.values])
    ]


def _reported_scores(timeline: Timeline) -> Curve:
    """Take the median, since a mean of the clients' RMSEs or AUCs is not that of their samples together."""
    medians = {}
    for one in timeline.rounds:
        included = one.closing_record.record.included if one.closing_record else []
        reported = (one.models[client].record.test_score for client in included if client in one.models)
        if scores := [score for score in reported if score is not None]:
            medians[one.number] = statistics.median(scores)
    return Curve("local models, the clients' median", medians)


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


def _counts(timeline: Timeline, audit: AuditReport, cells: list[Cell]) -> dict[str, str]:
    suspects = {finding.node_id for finding in audit.findings if finding.kind == "suspicion"}
    # The ledger and metrics.csv count an unavailable client as excluded.
    unavailable = sum(cell.state == "unavailable" for cell in cells)
    sent = "updates" if timeline.tasks and timeline.task.secure else "models"
    return {
        "rounds": f"{timeline.closed:,}",
        f"{sent} included": f"{sum(cell.state == 'included' for cell in cells):,}",
        "excluded": f"{sum(bool(cell.reason) for cell in cells) + unavailable:,}",
        **({"of which unavailable": f"{unavailable:,}"} if unavailable else {}),
        "clients suspected": f"{len(suspects.intersection(timeline.clients)):,}",
    }


def _head(timeline: Timeline, figures: Figures) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """Format the main figures, a classifier's further ones, and the accuracy on each class. Unknown ones are dashes."""
    main, further, classes = dict[str, str](), dict[str, str](), dict[str, str]()
    when = "" if figures.round_id == timeline.closed else f" in round {figures.round_id}"
    for name, value in figures.last.items():
        shown = format_number(value) if isinstance(value, int | float) and math.isfinite(value) else "-"
        is_further = is_classifier_metric(name, figures.last) and name != _own_metric(timeline)
        (further if is_further else classes if _is_of_a_class(name) else main)[name + when] = shown
    if figures.privacy:
        epsilon = figures.privacy.get("epsilon")
        main["ε"] = f"{epsilon:.4f}" if isinstance(epsilon, int | float) else "-"
    return main, further, classes


def _is_of_a_class(column: str) -> bool:
    return column.startswith("accuracy_") and column.removeprefix("accuracy_").isdecimal()


def _facts(timeline: Timeline, summary: Summary | None) -> dict[str, str]:
    if not timeline.tasks:
        return {}
    task, start = timeline.task, timeline.task.start_from
    last = next((one.closing_record for one in reversed(timeline.rounds) if one.closing_record), None)
    facts = {
        "Task": f"{task.task_id}, {'finished' if task.task_id in timeline.finished else 'not finished'}",
        "Repairs": task.repairs and f"round {task.repairs.round_id} of {task.repairs.task_id}: {task.repairs.reason}",
        "Model": task.model.name,
        "Started from": start and f"{start.name} ({start.sha256[:12]})",
        "Objective": _described(task.objective, "classification"),
        "Algorithm": _described(task.algorithm, "fedavg"),
        "Server optimiser": f"{_described(task.server_optimizer, 'sgd')}, learning rate {task.server_learning_rate:g}",
        "Schedule": _described(task.schedule, "constant"),
        "Clients": f"{len(task.members):,}, of which {min(task.cohort_rule.size, len(task.members)):,} in a round",
        "Availability": _availability(timeline),
        "Rules": ", ".join(rule.name for rule in (*task.defenses, task.aggregator)),
        "Secure aggregation": task.secure and describe_terms(task.secure.model_dump()),
        "Rounding error": (error := rounding_error(timeline)) and describe_rounding(error),
        "Training" + " in the last round" * bool(task.schedule): last and listed_settings(last.record.hyperparameters),
        "Last model": last and last.record.sha256,
        "Ledger": summary and summary.ledger,
    }
    return {name: str(value) for name, value in facts.items() if value}


def _availability(timeline: Timeline) -> str | None:
    """Read `clients.availability` from the folder's scenario, since the ledger does not have it."""
    with suppress(FedwitnessError, OSError, LookupError, TypeError):
        if (chance := read_yaml_file(timeline.folder.scenario)["clients"]["availability"]) < 1:
            return f"{chance:g}, by scenario.yaml"
    return None


def _described(rule: records.Rule | None, default: str) -> str:
    if rule is None:
        return default
    return f"{rule.name} ({listed_settings(rule.parameters)})" if rule.parameters else rule.name


def _digests(timeline: Timeline) -> str:
    """Pack each record's transaction id and its file's digest, if any. In hex, they would be most of a large page."""
    digests = (
        signed.tx_id + (signed.record.sha256 if isinstance(signed.record, _WITH_FILE) else "")
        for signed in timeline.entries
    )
    return base64.b64encode(bytes.fromhex("".join(digests))).decode()


def _group_row(group: GroupRound) -> dict[str, object]:
    return {
        "round": group.round,
        "group": group.group,
        "offered": len(group.clients),
        "summed": len(group.summed),
        "attempts": group.attempts,
        "phases": ", ".join(group.phases),
        "outcome": group.outcome,
    }


def _row(signed: Signed[records.Record], by_accuracy: bool) -> list[Any]:
    """Return block, task, round, node, kind and detail. A model also has its samples, two scores and its loss."""
    record, model = signed.record, list[Any]()
    kind, detail = type(record).__name__.lower(), getattr(record, "reason", "")
    if isinstance(record, records.ModelRecord):
        scores = ("training_accuracy", "test_accuracy") if by_accuracy else ("base_score", "test_score")
        figures = (getattr(record, name, None) for name in (*scores, "training_loss"))
        kind, model = record.role, [record.num_samples, *(v and float(format_number(v)) for v in figures)]
    if isinstance(record, records.GlobalModel) and record.round_id > 1:
        excluded = "".join(f", {client} {why}" for client, why in record.excluded.items())
        detail = f"closes round {record.round_id - 1}: {len(record.included)} included{excluded}"
    elif isinstance(record, records.Task) and record.parent:
        detail = f"continues round {record.parent.round_id} of {record.parent.task_id}: {record.parent.reason}"
    elif isinstance(record, records.Join):
        model = [record.num_samples]
    elif isinstance(record, records.MaskKey):
        kind, model = "key", [record.num_samples]
    elif isinstance(record, records.Phase):
        kind, detail = record.phase, describe_phase(vars(record))
        model = [None] * 4 * isinstance(record, _WITH_FILE)  # The script gives a digest to each row of full length.
    elif isinstance(record, records.WitnessCall | records.WitnessReport):
        kind, detail = kind.removeprefix("witness"), describe_witnessing(vars(record))
    elif isinstance(record, records.Admission | records.Removal):
        detail = record.member_id if isinstance(record, records.Removal) else record.member.node_id
    round_id = getattr(record, "round_id", None)
    return [signed.block, record.task_id, round_id, record.node_id, kind, detail, *model]
