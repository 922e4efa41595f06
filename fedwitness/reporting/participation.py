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
# From the usual to the rare.
STATES = {
    "included": "#b8d8ec",
    "unavailable": "#e9f1f6",
    "round still open": "#e4e4e4",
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


def grid_cells(timeline: Timeline, audit: AuditReport) -> Iterator[Cell]:
    """Yield a cell for each client that a round drew.

    Only a client that the audit suspects is marked: in the round of the finding, and in those that led to it.
    """
    about: dict[tuple[str | None, int | None, str | None], list[str]] = defaultdict(list)
    for finding in audit.findings:
        if finding.kind == "suspicion":
            about[finding.task_id, finding.round_id, finding.node_id].append(finding.code)
    suspects = {(task_id, node_id) for task_id, _, node_id in about}
    for one in timeline.rounds:
        excluded, reasons, task_id = one.excluded, exclusion_reasons(one), one.global_record.record.task_id
        accused = audit.accused.get((task_id, one.number), {})
        for client in one.global_record.record.cohort:
            reason, why = excluded.get(client, ""), reasons.get(client, "")
            doubts = [*about.get((task_id, one.number, client), ())]
            if client in accused and (task_id, client) in suspects:
                doubts.append(accused[client])
            # A client that is offline now and then is part of the scenario, and was not excluded.
            state, why = ("unavailable", "") if why == "declined: unavailable" else (_state(reason, one), why)
            yield Cell(one.number, client, state, why, "; ".join(doubts))


def links(timeline: Timeline) -> list[dict[str, object]]:
    """Count the whole transfers between the server and each client, by the records that the two signed."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for one in timeline.rounds:
        as_it_happened = timeline.lines[one.global_record.record.task_id][one.number - 1]  # A repair fetches nothing.
        excluded, download = (
            as_it_happened.excluded,
            {"downloads": 1, "bytes_download": _size(one.global_record.record)},
        )
        for client, model in one.models.items():
            counts[client].update(download)
            if (reason := excluded.get(client)) in _TRANSFER_FAULTS:
                counts[client].update(failed_uploads=1)
            elif one.closing_record and reason not in ("absent", *get_args(records.MetadataFault)):
                counts[client].update(uploads=1, bytes_upload=_size(model.record))
        for client in one.keys:
            counts[client].update(download)
        for client, upload in _masked_uploads(one):
            counts[client].update(upload)
        for client, decline in one.declines.items():
            if decline.record.reason in _TRANSFER_FAULTS:
                counts[client].update(failed_downloads=1)
            elif decline.record.reason in ("record-refused", *_FILE_FAULTS):
                counts[client].update(download)
    return [
        {"client": client} | {name: counts[client][name] for name in LINK_COLUMNS[1:]}
        for client in records.in_node_order(counts)
    ]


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
