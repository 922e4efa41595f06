"""Where a task keeps only its last rounds' models, all that their absence leaves unchecked is said once."""

from collections import deque

from fedwitness.chaincode.records import Task

from .findings import AuditReport, Finding, Place

_FOR_LACK_OF_A_FILE = ("model-missing", "aggregate", "exclusion")


class Pruning:
    """A file that is missing from a round that should have been kept is still listed by itself."""

    def __init__(self, task: Task, report: AuditReport) -> None:
        self._kept = None if task.keep_models == "all" else task.keep_models
        self._report = report
        self._seen = len(report.unchecked)
        self._recent: deque[Finding] = deque()
        self._task_id = task.task_id
        self._round_id = self._files = self._first = self._last = 0

    def see_opening(self, round_id: int) -> None:
        if self._kept is None:
            return
        self._round_id, new = round_id, self._report.unchecked[self._seen :]
        del self._report.unchecked[self._seen :]
        for finding in sorted(new, key=lambda finding: finding.round_id or 0):
            is_ours = finding.code in _FOR_LACK_OF_A_FILE and finding.task_id == self._task_id
            (self._recent if is_ours else self._report.unchecked).append(finding)
        self._seen = len(self._report.unchecked)
        while self._recent and (self._recent[0].round_id or 0) < round_id - self._kept:
            old = self._recent.popleft()
            self._files += old.code == "model-missing"
            self._first, self._last = self._first or old.round_id or 0, max(self._last, old.round_id or 0)

    def conclude(self, has_finished: bool) -> None:
        if self._kept is None:
            return
        # The server prunes just before it opens a round, and may have been stopped in between.
        self.see_opening(self._round_id + (not has_finished))
        self._report.unchecked += self._recent
        if self._first:
            Place(self._report, self._first).cannot_check(
                "pruned",
                None,
                f"The task keeps the models of its last {self._kept} rounds, and {self._files} of rounds "
                f"{self._first} to {self._last} are gone. There, no digest, aggregate or reason that rests on a file "
                "was checked, and no update was looked at. Their records were checked.",
            )
