"""Passes each record of a ledger to the audit of its task."""

from collections.abc import Callable, Iterator, Sequence

from fedwitness.chaincode import records
from fedwitness.fl_nodes.lineage import Participation

from ..runs.entries import Entry
from .checks.base import Check
from .context import AuditContext
from .files import ModelFiles
from .findings import AuditReport, Location
from .replays import Replays
from .supplied import Supplied
from .surveys import SurveyAudit
from .task_audit import TaskAudit


class Tasks:
    """The audits of a ledger's tasks.

    `read_again` yields the entries from the start. A repair needs that, since no audit holds a round that has closed.
    `further` make the checks that this audit has beside the registered ones.
    """

    codes = ("parent", *SurveyAudit.codes)

    def __init__(
        self,
        files: ModelFiles,
        supplied: Supplied,
        report: AuditReport,
        read_again: Callable[[], Iterator[Entry]],
        further: Sequence[Callable[[], Check]] = (),
    ) -> None:
        self._further = further
        self._files = files
        self._supplied = supplied
        self._report = report
        self._read_again = read_again
        self._audits: dict[str, TaskAudit] = {}
        self._participation: dict[str, Participation] = {}
        self._surveys = SurveyAudit()

    def add(self, entry: Entry) -> bool:
        """Audit an accepted entry. Returns False if its task cannot be audited."""
        record = entry.transaction.record
        self._report.holders.add(entry.transaction, entry.block)
        if isinstance(record, records.SurveyRecord):
            self._surveys.add(record)
            return True
        if isinstance(record, records.Task):
            self._report.add(*self._surveys.check(record, Location(block=entry.block)))
            self._begin(record, Location(block=entry.block))
        if audit := self._audits.get(record.task_id):
            audit.add(entry.signed)
        return audit is not None

    def end(self) -> None:
        """End the audit of each task."""
        for task_id, audit in self._audits.items():
            self._report.current_task = task_id
            audit.end()
        self._report.current_task = None

    def _begin(self, task: records.Task, at: Location) -> None:
        if not (parent := task.repairs):
            audit = self._new_audit(task, self._report)
        elif parent.task_id in self._audits:
            audit = self._audit_of_repair(task)
        else:
            message = f"{task.task_id} repairs {parent.task_id}, which ledger/ does not list."
            self._report.add(at.unchecked("parent", None, message))
            return
        self._audits[task.task_id] = audit
        self._report.tasks.append(task.task_id)

    def _new_audit(self, task: records.Task, report: AuditReport, *, is_rereading: bool = False) -> TaskAudit:
        replays = Replays(task, self._supplied)
        context = AuditContext(task, self._files, replays, report, self._supplied, is_rereading=is_rereading)
        context.participation = {} if is_rereading else self._participation
        return TaskAudit(context, self._further)

    def _audit_of_repair(self, repair: records.Task) -> TaskAudit:
        """Read the repair's ancestors again, each up to its repaired round, and discard what is found there."""
        line = [repair]  # From the repair back to the first task.
        while parent := line[-1].repairs:
            line.append(self._audits[parent.task_id].context.task)
        first, discarded = line.pop(), AuditReport()
        audit = self._new_audit(first, discarded, is_rereading=True)
        for entry in self._read_again():
            record, child = entry.transaction.record, line[-1]
            if entry.refusal or entry.invalid or record.task_id != audit.context.task.task_id:
                continue
            if isinstance(record, records.GlobalModel) and child.repairs and record.round_id > child.repairs.round_id:
                line.pop()
                audit.continue_as(child, entry.signed, discarded if line else self._report, is_rereading=bool(line))
                if not line:
                    return audit
            else:
                audit.add(entry.signed)
        raise LookupError(f"the round that {repair.task_id} repairs was not in the ledger when it was read again")
