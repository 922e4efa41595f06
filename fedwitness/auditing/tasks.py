"""The tasks of one ledger, and how the audit of a repair takes over from its parent's."""

from collections.abc import Callable, Iterator

from fedwitness.chaincode import records

from ..runs.entries import Entry
from .files import ModelFiles
from .findings import AuditReport, Place
from .replays import Supplied
from .task_audit import TaskAudit

_NAMED = 10


class Tasks:
    """`read_again` gives the entries from the start, since no audit holds the round that a repair will go back to."""

    def __init__(
        self, files: ModelFiles, supplied: Supplied, report: AuditReport, read_again: Callable[[], Iterator[Entry]]
    ) -> None:
        self._files = files
        self._supplied = supplied
        self._report = report
        self._read_again = read_again
        self._audits: dict[str, TaskAudit] = {}

    def see(self, entry: Entry) -> bool:
        """Whether the entry's task is one that can be followed."""
        record = entry.transaction.record
        if isinstance(record, records.Task):
            self._begin(record, Place(self._report, block=entry.block))
        elif record.task_id in self._audits:
            self._audits[record.task_id].see(record, entry.block)
        return record.task_id in self._audits

    def conclude(self) -> None:
        for task_id, audit in self._audits.items():
            self._report.current_task = task_id
            audit.conclude()
            if not audit.finished:
                message = f"Task {task_id} has not finished: it is running, was stopped, or lost its last blocks."
                Place(self._report).note("unfinished", None, message)
        self._report.current_task = None

    def _begin(self, task: records.Task, place: Place) -> None:
        if not (parent := task.repairs):
            audit = TaskAudit(task, self._files, self._supplied, self._report)
        elif parent.task_id in self._audits:
            audit = self._as_it_stood(parent)
            audit.go_on_as(task, self._report)
            gone = {m.node_id for m in self._audits[parent.task_id].task.members} - {m.node_id for m in task.members}
            Place(self._report, parent.round_id, place.block).note(
                "repair",
                task.node_id,
                f"{task.task_id} closes round {parent.round_id} of {parent.task_id} again without "
                f"{_some(parent.without or [])}, and bars {_some(records.in_node_order(gone))} from later rounds. "
                f"Its reason: {parent.reason}",
            )
        else:
            place.cannot_check("parent", None, f"{task.task_id} repairs {parent.task_id}, which ledger/ does not list.")
            return
        self._audits[task.task_id] = audit
        self._report.tasks.append(task.task_id)

    def _as_it_stood(self, parent: records.Parent) -> TaskAudit:
        """The audit of the line up to that round's close. What it finds there was found the first time."""
        ends = {parent.task_id: parent.round_id}
        while before := (first := self._audits[next(reversed(ends))].task).repairs:
            ends[before.task_id] = before.round_id
        scrap = AuditReport()
        audit = TaskAudit(first, self._files, self._supplied, scrap, sees_behaviour=False)
        for entry in self._read_again():
            record = entry.transaction.record
            if entry.refusal or entry.invalid or record.task_id not in ends:
                continue
            if isinstance(record, records.Task):
                if record.task_id != first.task_id:
                    audit.go_on_as(record, scrap, sees_behaviour=False)
            elif isinstance(record, records.GlobalModel) and record.round_id > ends[record.task_id]:
                del ends[record.task_id]
                audit.first_close = record
                if not ends:
                    break
            else:
                audit.see(record, entry.block)
        return audit


def _some(clients: list[str]) -> str:
    more = f" and {len(clients) - _NAMED} more" if len(clients) > _NAMED else ""
    return ", ".join(clients[:_NAMED]) + more or "nobody"
