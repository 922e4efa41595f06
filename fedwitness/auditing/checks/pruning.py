"""Sums up, in one finding, all that is unchecked because the task deletes its old models."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check

_FOR_LACK_OF_A_FILE = ("model-missing", "aggregate", "exclusion", "payload", "vector-missing")


class PruningCheck(Check):
    """Holds back such findings until their round is old enough to be pruned. Those of kept rounds stay as they are."""

    codes = ("pruned",)

    def __init__(self) -> None:
        self._held_back: deque[Finding] = deque()
        self._entries_seen = self._open_round = 0
        self._pruned_files = self._first_pruned = self._last_pruned = 0
        self._has_finished = False

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterable[Finding]:
        if isinstance(signed.record, records.Task):
            self._entries_seen = len(context.report.unchecked)
        if isinstance(signed.record, records.Task | records.Finish):
            self._has_finished = isinstance(signed.record, records.Finish)
        return ()

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterable[Finding]:
        if context.task.keep_models != "all" and not context.is_rereading:
            self._open_round = signed.record.round_id
            self._absorb_before(self._open_round - context.task.keep_models, context)
        return ()

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        if (kept := context.task.keep_models) == "all":
            return
        # The server prunes just before it opens a round, and may have been stopped in between.
        self._absorb_before(self._open_round + (not self._has_finished) - kept, context)
        context.report.unchecked += self._held_back
        if self._first_pruned:
            yield Location(self._first_pruned).unchecked(
                "pruned",
                None,
                f"The task keeps the models of its last {kept} rounds, and {self._pruned_files} of rounds "
                f"{self._first_pruned} to {self._last_pruned} are gone. There, no digest, aggregate or reason that "
                "rests on a file was checked, and no update was looked at. Their records were checked.",
            )

    def _absorb_before(self, first_kept: int, context: AuditContext) -> None:
        unchecked = context.report.unchecked
        new = unchecked[self._entries_seen :]
        del unchecked[self._entries_seen :]
        for finding in sorted(new, key=lambda finding: finding.round_id or 0):
            is_ours = finding.code in _FOR_LACK_OF_A_FILE and finding.task_id == context.task.task_id
            (self._held_back if is_ours else unchecked).append(finding)
        self._entries_seen = len(unchecked)
        while self._held_back and (round_id := self._held_back[0].round_id or 0) < first_kept:
            self._pruned_files += self._held_back.popleft().code == "model-missing"
            self._first_pruned, self._last_pruned = self._first_pruned or round_id, max(self._last_pruned, round_id)
