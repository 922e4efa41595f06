"""Folds one task's records into rounds, and calls the registered checks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import RoundFold, Signed

from .checks import registry
from .checks.base import Check, location_of
from .context import AuditContext
from .findings import AuditReport, Finding


class TaskAudit:
    """The audit of one task. It holds the open round, and whatever the checks keep."""

    codes = ("uncovered-record",)

    def __init__(self, context: AuditContext, further: Sequence[Callable[[], Check]] = ()) -> None:
        self.context = context
        self._fold = RoundFold(context.task)
        self._checks = [check() for check in registry.CHECKS] + [check() for check in further]
        self._covered = {*registry.COVERED_BY_CONTRACT, *(kind for check in self._checks for kind in check.covers)}

    def add(self, signed: Signed[Any]) -> None:
        """Check the task's next record."""
        record, context = signed.record, self.context
        if type(record) not in self._covered:
            message = f"No check covers the {type(record).__name__} record of {record.node_id}."
            context.report.add(location_of(signed).unchecked("uncovered-record", record.node_id, message))
        closed = self._fold.add(signed)
        self._run(lambda check: check.on_record(signed, context))
        if closed:
            self._run(lambda check: check.on_round(closed, context))
        if isinstance(record, records.GlobalModel):
            context.members = self._fold.members
            self._run(lambda check: check.on_open(signed, closed, context))
            context.forget_files()

    def end(self) -> None:
        """Report what only the whole history shows."""
        if unclosed := self._fold.open_round:
            self._run(lambda check: check.on_unclosed(unclosed, self.context))
        self._run(lambda check: check.on_end(self.context))

    def continue_as(
        self, repair: records.Task, first_close: Signed[records.GlobalModel], report: AuditReport, *, is_rereading: bool
    ) -> None:
        """Go on with a repair of the open round, which the parent closed with `first_close`. The checks keep state."""
        assert self._fold.open_round
        repaired = replace(self._fold.open_round, closing_record=first_close)
        self.context = replace(
            self.context,
            task=repair,
            report=report,
            is_rereading=is_rereading,
            parent=self.context.task,
            repaired=repaired,
        )
        self._fold = RoundFold(repair, repaired)

    def _run(self, hook: Callable[[Check], Iterable[Finding]]) -> None:
        for check in self._checks:
            for finding in hook(check):
                self.context.report.add(finding)
                if finding.code not in check.codes:
                    raise LookupError(f"{type(check).__name__} does not declare the code {finding.code!r}")
