"""What became of each client in each round, and what crossed its link. Both follow from the ledger alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import get_args

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.steps import replies_of
from fedwitness.fl_nodes.history import Round

from ..auditing.findings import AuditReport
from ..runs.secure_rounds import exclusion_reasons
from ..runs.timeline import Timeline

_TRANSFER_FAULTS = get_args(records.TransferFault)
_FILE_FAULTS = get_args(records.FileFault)
_NOT_FETCHED = ("absent", *get_args(records.MetadataFault))
# From the usual to the rare.
STATES = {
    "included": "#9cc9e6",
    "unavailable": "#dbe9f2",
    "round still open": "#d4d8dc",
    "declined": "#999999",
    "too few clients": "#f0e442",
    "sum not opened": "#b3a21a",
    "filtered by a rule": "#009e73",
    "absent": "#333333",
    "dropped out": "#6b4c9a",
    "withdrew": "#8c510a",
    "transfer failed": "#e69f00",
    "unusable": "#cc79a7",
    "removed": "#0072b2",
}
LINK_COLUMNS = (
    "client",
    "downloads",
    "bytes_download",
    "uploads",
    "bytes_upload",
    "failed_downloads",
    "failed_uploads",
)


@dataclass(frozen=True, slots=True)
class Cell:
    """One client in one round. `reason` is why it was excluded, and `suspected` what the audit holds against it."""

    round: int
    client: str
    state: str
    reason: str
    suspected: str


#: (task, round) -> node -> what the audit holds against it there, as (kind, code).
Marks = dict[tuple[str | None, int], dict[str, list[tuple[str, str]]]]


def audit_marks(audit: AuditReport) -> Marks:
    """Mark each node in the round of a finding against it, and a suspected one also in the rounds that led to that."""
    marks: Marks = defaultdict(lambda: defaultdict(list))
    for finding in audit.findings:
        if finding.node_id and finding.round_id:
            marks[finding.task_id, finding.round_id][finding.node_id].append((finding.kind, finding.code))
    suspects = {(finding.task_id, finding.node_id) for finding in audit.findings if finding.kind == "suspicion"}
    for (task_id, number), accused in audit.accused.items():
        for client, why in accused.items():
            if (task_id, client) in suspects:
                marks[task_id, number][client].append(("suspicion", why))
    return dict(marks)


def outcomes(one: Round) -> Iterator[tuple[str, str, str]]:
    """Yield each client that a round drew, with its state and the reason for its exclusion, if any."""
    excluded, reasons = one.excluded, exclusion_reasons(one)
    for client in one.global_record.record.cohort:
        # A client that is offline now and then is part of the scenario, and was not excluded.
        if (why := reasons.get(client, "")) == "declined: unavailable":
            yield client, "unavailable", ""
        else:
            yield client, _state(excluded.get(client, ""), one), why


def grid_cells(timeline: Timeline, audit: AuditReport) -> Iterator[Cell]:
    """Yield a cell for each client that a round drew."""
    marks = audit_marks(audit)
    for one in timeline.rounds:
        marked = marks.get((one.global_record.record.task_id, one.number), {})
        for client, state, why in outcomes(one):
            doubts = (code for kind, code in marked.get(client, ()) if kind == "suspicion")
            yield Cell(one.number, client, state, why, "; ".join(doubts))


def links(timeline: Timeline) -> list[dict[str, object]]:
    """Count the whole transfers between the server and each client, by the records that the two signed."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for one in timeline.rounds:
        for client, added in transfers(timeline, one):
            counts[client].update(added)
    return [
        {"client": client} | {name: counts[client][name] for name in LINK_COLUMNS[1:]}
        for client in records.in_node_order(counts)
    ]


def transfers(timeline: Timeline, one: Round) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield what each transfer of a round adds to its client's counts."""
    excluded = timeline.lines[one.global_record.record.task_id][one.number - 1].excluded  # A repair fetches nothing.
    download = {"downloads": 1, "bytes_download": _size(one.global_record.record)}
    for client, model in one.models.items():
        yield client, download
        if (reason := excluded.get(client)) in _TRANSFER_FAULTS:
            yield client, {"failed_uploads": 1}
        elif one.closing_record and reason not in _NOT_FETCHED:
            yield client, {"uploads": 1, "bytes_upload": _size(model.record)}
    for client in one.keys:
        yield client, download
    yield from _masked_uploads(one)
    for client, decline in one.declines.items():
        if decline.record.reason in _TRANSFER_FAULTS:
            yield client, {"failed_downloads": 1}
        elif decline.record.reason in ("record-refused", *_FILE_FAULTS):
            yield client, download


def _masked_uploads(one: Round) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield what each masked vector adds to its client's counts. Each attempt has vectors of its own."""
    for steps in one.steps.values():
        for step, following in pairwise(steps):
            for client, masked in replies_of(step, records.Masked).items():
                if (reason := following.request.record.excluded.get(client)) in _TRANSFER_FAULTS:
                    yield client, {"failed_uploads": 1}
                elif reason not in ("dropped-out", "too-large"):
                    yield client, {"uploads": 1, "bytes_upload": masked.size}


def _size(record: records.ModelRecord) -> int:
    return record.size + (record.payload.size if record.payload else 0)


def _state(reason: str, one: Round) -> str:
    if not reason:
        return "included" if one.closing_record else "round still open"
    if reason.startswith(records.RULE_REASONS):
        return "filtered by a rule"
    if reason in _TRANSFER_FAULTS:
        return "transfer failed"
    if reason in ("too-few-to-sum", "not-unmasked"):
        return "sum not opened"
    return name if (name := reason.replace("-", " ")) in STATES else "unusable"
