"""Audits a folder whose ledger may still grow, and reads each block only once."""

from collections.abc import Callable, Sequence
from itertools import islice

from ..runs.entries import Entry
from ..runs.evidence_manifest import Manifest
from ..runs.folder import PathLike, RunFolder
from ..runs.stored_ledger import block_reader
from ..settings.groups import PlugIn
from .audit import compared_blocks, read_comparisons, reporting_damage, reporting_failure
from .findings import AuditReport
from .ledger_audit import LedgerAudit
from .left_out import merge_left_out
from .sources import block_source
from .supplied import Supplied


class RunningAudit:
    """`audit` in steps: `read_on` as often as wanted, then `end`. The arguments are those of `audit`."""

    def __init__(
        self,
        folder: RunFolder,
        checkpoint: PathLike | None = None,
        *,
        rules: Sequence[str | PlugIn] = (),
        secret: PathLike | None = None,
        see: Callable[[Entry], None] = lambda entry: None,
    ) -> None:
        self.report = AuditReport()
        #: Whether it reads no further, since a block is damaged, the audit failed, or it has ended.
        self.has_stopped = False
        self._folder, self._manifest = folder, Manifest.of(folder)
        self._comparisons = read_comparisons(checkpoint, None, None, self.report)
        source, supplied = block_source(folder, None, None, []), Supplied.read(rules, secret)
        self._new_blocks = block_reader(folder)
        self._audit = LedgerAudit(folder, source, supplied, self.report, see)

    def read_on(self, most: int | None = None) -> int:
        """Audit the blocks that are new, or the `most` first of them. Returns how many it has read."""
        report, before = self.report, self.report.checked["blocks"]
        if not self.has_stopped:
            self.has_stopped = True
            with reporting_failure(report), reporting_damage(report):
                for block in compared_blocks(islice(self._new_blocks(), most), [], report):
                    for comparison in self._comparisons:
                        comparison.add(block)
                    self._audit.add(block)
                self.has_stopped = False
        return report.checked["blocks"] - before

    def end(self) -> None:
        """Add what only the whole history shows. The report is then the one that `audit` gives. Call it once."""
        self.read_on()
        with reporting_failure(self.report):
            if not self.has_stopped:
                for comparison in self._comparisons:
                    comparison.end(is_live=False)
                self._audit.end()
            self._audit.files.check_the_rest()
            merge_left_out(self._folder, self._manifest, self.report)
        self.has_stopped = True

    def close(self) -> None:
        self._audit.close()
