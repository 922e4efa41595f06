"""The page of one run, as report.html holds it and as `explore` serves it."""

import base64
import gzip
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.task_ids import number_of

from ..auditing.findings import AuditReport
from ..auditing.silo_audit import SiloAudit
from ..runs.folder import RunFolder
from ..runs.results import Summary, format_number, read_metrics, read_summary
from ..runs.secure_rounds import group_rounds
from ..runs.spreadsheets import write_csv
from ..runs.timeline import Timeline
from ..runs.trace_report import TraceReport
from .figures import backed_figures, signed_result
from .page_data import PageData
from .pages import data_address, render_parts, write_page
from .participation import LINK_COLUMNS, STATES, Cell, grid_cells, links
from .plots import Grid, Plot, export_plots
from .privacy_section import budget_section, privacy_section
from .run_facts import changed_at, model_figures, task_facts
from .run_plots import run_plots
from .task_rounds import sum_row
from .trace_section import TraceSection
from .verdict import headline

SCRIPTS = ("store.js", "search.js", "findings.js", "ledger.js", "record.js", "network.js", "grid.js", "views.js")
_MAX_PLOTS = 14
#: The most that report.html holds of the records' compressed fields.
MAX_RECORD_BYTES = 96 * 10**6


@dataclass(frozen=True)
class Progress:
    """How far a run and its audit are. `status` says that in words, on a live page."""

    status: str = ""
    is_running: bool = False
    #: Whether the audit has made its last checks.
    is_final: bool = True


class RunPage:
    """A page that follows a timeline and its audit as they grow. `address_of` gives the address of a task's plot."""

    def __init__(
        self, timeline: Timeline, audit: AuditReport, address_of: Callable[[str, Plot], str], *, is_live: bool = False
    ) -> None:
        self.timeline, self.audit, self.data = timeline, audit, PageData()
        #: Each task's plots, and its parts of the page as HTML by their names. The key None has the shared parts.
        self.plots: dict[str, list[Plot]] = {}
        self.parts: dict[str | None, dict[str, str]] = {}
        self._address_of, self._is_live = address_of, is_live
        self._made_from: dict[str, object] = {}

    def update(self, progress: Progress, trace: TraceSection | None = None) -> None:
        """Bring the data and the parts up to date."""
        timeline, folder = self.timeline, self.timeline.folder
        self.data.update(timeline, self.audit)
        summary, changed = read_summary(folder), [changed_at(path) for path in (folder.metrics, folder.truth)]
        for task_id in timeline.tasks:
            is_last = task_id == timeline.task.task_id
            closed, is_finished = self.data.tasks[task_id].closed, task_id in timeline.finished
            made_from = closed, is_finished, progress.is_final, len(self.audit.findings), is_last and (summary, changed)
            if made_from != self._made_from.get(task_id):
                values = self._task_values(timeline.up_to(task_id), progress, is_last)
                self.parts[task_id], self._made_from[task_id] = render_parts("task_parts.html", **values), made_from
        self.parts[None] = render_parts("run_parts.html", **self._run_values(summary, progress, trace))

    def values(self) -> dict[str, Any]:
        """Return what run.html needs. It shows the newest task."""
        newest = self.parts[self.timeline.task.task_id] if self.timeline.tasks else {}
        return {"name": self.timeline.folder.path.resolve().name, "parts": self.parts[None] | newest}

    def _run_values(self, summary: Summary | None, progress: Progress, trace: TraceSection | None) -> dict[str, Any]:
        audit, folder = self.audit, self.timeline.folder
        is_role = not folder.scenario.is_file()
        stopped = {
            name: own.stopped for name, own in (SiloAudit.all_in(folder) if is_role else {}).items() if own.stopped
        }
        return {
            "audit": audit,
            "headline": headline(audit, progress.is_final, list(stopped)),
            "tally": Counter(finding.kind for finding in (*audit.findings, *audit.unchecked)),
            "progress": progress,
            "summary": summary,
            "stopped": stopped,
            "is_evidence": folder.evidence_manifest.is_file(),
            "lacks_summary": not (summary or self._is_live or is_role),
            # The examples are real inputs from private/, which a live page never serves.
            "privacy": privacy_section(folder, summary, with_examples=not self._is_live),
            "trace": trace,
            "trace_plots": [(trace.plot, data_address(trace.plot))] if trace else [],
        }

    def _task_values(self, timeline: Timeline, progress: Progress, is_last: bool) -> dict[str, Any]:
        task, rounds = timeline.task, self.data.tasks[timeline.task.task_id]
        files = timeline.folder if is_last else _files_of(timeline.folder, task.task_id)
        summary = read_summary(files) if is_last or files != timeline.folder else None
        figures = backed_figures(timeline, summary, read_metrics(files))
        positive = summary.positive_class if summary else None
        main, further, classes = model_figures(timeline, figures)
        if not main:
            main = {f"{name}, as the server signed": format_number(v) for name, v in signed_result(timeline).items()}
        is_evidence = timeline.folder.evidence_manifest.is_file()
        if budget := budget_section(timeline) if is_evidence and progress.is_final else None:
            main["ε, as declared"] = budget.epsilon
        has_two_classes = bool(task.model.encoding and task.model.encoding.classes == 2)
        if further and has_two_classes and task.targets == "classes":
            further = {"positive class": "-" if positive is None else positive} | further
        plots = self.plots[task.task_id] = run_plots(timeline, figures.metrics, positive)
        # Averages over many classes say little more than the accuracy's curve, and a plot takes time to draw.
        if task.metric == "accuracy" and not has_two_classes:
            plots = [plot for plot in plots if plot.name != "classifier"]
        return {
            "task": task,
            "score": _silo_score(timeline, figures.round_id),
            "main": main,
            "counts": self._counts(timeline),
            "further": further,
            "classes": classes,
            # A live run's files may be ahead of its audit, and they are about its last task.
            "left_out": figures.left_out if progress.is_final and is_last else "",
            "facts": task_facts(timeline, summary, rounds.rounding_error),
            "plots": [(plot, self._address_of(task.task_id, plot)) for plot in plots[:_MAX_PLOTS]],
            "more_plots": max(0, len(plots) - _MAX_PLOTS),
            "is_evidence": is_evidence,
            "has_reported_figures": rounds.has_reported_figures,
            "budget": budget,
        }

    def _counts(self, timeline: Timeline) -> dict[str, str]:
        states = self.data.tasks[timeline.task.task_id].states
        # A repair's rounds include those that it shares with its parent.
        tasks = {timeline.task.task_id, *(one.global_record.record.task_id for one in timeline.rounds)}
        suspects = {one.node_id for one in self.audit.findings if one.kind == "suspicion" and one.task_id in tasks}
        return {
            "rounds": f"{timeline.closed:,}",
            f"{'updates' if timeline.task.secure else 'models'} included": f"{states['included']:,}",
            # The ledger and metrics.csv count an unavailable client as excluded.
            "excluded": f"{states.total() - states['included']:,}",
            **({"of which unavailable": f"{states['unavailable']:,}"} if states["unavailable"] else {}),
            "clients suspected": f"{len(suspects.intersection(timeline.clients)):,}",
        }


def write_run_page(
    timeline: Timeline,
    audit: AuditReport,
    out: Path | None = None,
    export: Path | None = None,
    trace: TraceReport | None = None,
) -> Path:
    """Write a run's report.html. With `export`, also write its plots and tables into that folder."""
    page = RunPage(timeline, audit, lambda _, plot: data_address(plot))
    traced = TraceSection.of(trace) if trace else None
    page.update(Progress(), traced)
    if export:
        plots = page.plots[timeline.task.task_id] if timeline.tasks else []
        _export(timeline, audit, [*plots, *([traced.plot] if traced else [])], export)
        if traced:
            traced.export_tables(export)
    for task_id in list(timeline.tasks)[:-1]:  # The newest task's parts are in the document itself.
        page.data.put(f"parts/{task_id}", page.parts[task_id])
    chunks, size = [], 0
    for chunk in page.data.chunks:
        if (size := size + len(packed := chunk.packed())) <= MAX_RECORD_BYTES:
            chunks.append(base64.b64encode(packed).decode())
    items = base64.b64encode(gzip.compress(page.data.since(0).encode(), 4, mtime=0)).decode()
    return write_page(
        out or timeline.folder.report, "run.html", SCRIPTS, [], **page.values(), items=items, chunks=chunks
    )


def _export(timeline: Timeline, audit: AuditReport, plots: Sequence[Plot], folder: Path) -> None:
    cells = list(grid_cells(timeline, audit))
    clients = records.in_node_order({*timeline.clients, *(cell.client for cell in cells)})
    rows, states = {client: n for n, client in enumerate(clients)}, {state: n for n, state in enumerate(STATES)}
    places = [(cell.round, rows[cell.client], states[cell.state]) for cell in cells]
    marked = [(cell.round, rows[cell.client]) for cell in cells if cell.suspected]
    grid = [Grid("grid", "Clients by round", clients, places, list(STATES.items()), marked)] if cells else []
    export_plots([*plots, *grid], folder)
    write_csv(folder / "grid.csv", [column.name for column in fields(Cell)], map(asdict, cells))
    write_csv(folder / "traffic.csv", LINK_COLUMNS, links(timeline))
    if sums := [sum_row(group) for one in timeline.rounds for group in group_rounds(timeline.task, one)]:
        write_csv(folder / "sums.csv", list(sums[0]), sums)


def _silo_score(timeline: Timeline, round_id: int) -> records.SiloScore | None:
    closing = timeline.round(round_id).closing_record if round_id else None
    return closing.record.silo_score if closing else None


def _files_of(folder: RunFolder, task_id: str) -> RunFolder:
    """Return the folder with an earlier task's figures. A deployed server moves them when its next task begins."""
    moved = folder.path / "tasks" / str(number_of(task_id))
    return RunFolder(moved) if moved.is_dir() else folder
