"""Takes a ledger's verified blocks one at a time, and hands their records to the checks."""

from collections.abc import Callable, Iterable, Sequence

from fedwitness.ledger_gateway.ledger import VerifiedBlock
from fedwitness.ledger_gateway.world_state import KeyValues

from ..runs.entries import Entry, replay, replay_on
from ..runs.folder import RunFolder
from .checks.base import Check
from .files import ModelFiles
from .findings import AuditReport, Location
from .refusals import Refusals
from .sources import BlockSource
from .supplied import Supplied
from .tasks import Tasks


class LedgerAudit:
    """The audit of a ledger's tasks so far. It enters its findings in `report` as the blocks come.

    `source` is read only to set up the audit of a repair. `see` is called with each transaction that counts.
    """

    def __init__(
        self,
        folder: RunFolder,
        source: BlockSource,
        supplied: Supplied,
        report: AuditReport,
        see: Callable[[Entry], None] = lambda entry: None,
        further: Sequence[Callable[[], Check]] = (),
    ) -> None:
        self.files = ModelFiles(folder, report)
        self._scope, self._report, self._see = source.scope, report, see
        self._tasks = Tasks(self.files, supplied, report, lambda: replay(source.read(), source.scope), further)
        self._refusals = Refusals(report)
        self._state = KeyValues()
        self._partial_blocks = 0

    def add(self, block: VerifiedBlock) -> None:
        """Audit the next block."""
        self.check(self.replay(block))

    def replay(self, block: VerifiedBlock) -> list[Entry]:
        """Run the next block through the contract. With `check`, this is `add` for a caller that must fetch files."""
        self._partial_blocks += block.is_partial
        return list(replay_on(self._state, [block], self._scope))

    def check(self, entries: Iterable[Entry]) -> None:
        """Hand a block's entries to the checks."""
        for entry in entries:
            self._report.current_task = entry.transaction.record.task_id
            if self._refusals.accepts(entry) and self._tasks.add(entry):
                self._see(entry)
            self._report.current_task = None

    def end(self) -> None:
        """Report what only the whole history shows."""
        report, scope = self._report, self._scope
        self._refusals.end()
        self._tasks.end()
        if not report.tasks or (scope and scope.tasks[-1] not in report.tasks):
            message = f"The ledger holds no task{f' {scope.tasks[-1]}' if scope else ''} to check."
            report.add(Location().unchecked("no-task", None, message))
        if self._partial_blocks:
            message = (
                f"The channel is shared, and others' transactions were taken out of {self._partial_blocks} blocks. "
                "No record that a later one rests on is missing. Only a checkpoint shows that no other is."
            )
            report.add(Location().note("shared-channel", None, message))

    def close(self) -> None:
        self.files.close()
        self._state.close()
