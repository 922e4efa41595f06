"""What a check may read beside the records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedwitness.chaincode.records import Task, Tensor
from fedwitness.fl_nodes.algorithms.secure.sums import GroupSum, open_sums
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.lineage import Participation
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.weights import UnusableModel, Weights

from .files import Copy, ModelFiles
from .findings import AuditReport, Finding
from .replays import CannotReplay, Replays
from .supplied import Supplied


@dataclass
class AuditContext:
    """The task that is being audited, its files, and the replays of its rules."""

    task: Task
    files: ModelFiles
    replays: Replays
    report: AuditReport
    #: The code that the auditor named.
    supplied: Supplied
    #: The task's clients at its latest global record, in node order.
    members: tuple[str, ...] = ()
    #: Whether these records were audited before, and are read again only to set up the audit of a repair.
    is_rereading: bool = False
    #: In a repair: the task that it repairs, and the round that it closes again, as that task closed it.
    parent: Task | None = None
    repaired: Round | None = None
    #: Who was drawn in each of the ledger's tasks so far. The audits of all tasks share it.
    participation: dict[str, Participation] = field(default_factory=dict)
    #: The silos that have withdrawn in this task, each with the block of that record.
    withdrawn: dict[str, int] = field(default_factory=dict)
    _copies: dict[tuple[str, str], list[Copy]] = field(default_factory=dict)
    _sums: tuple[Round, list[GroupSum]] | None = None

    def copies(self, sha256: str, maker: str) -> list[Copy]:
        """Return the maker's and the server's copies of a file, whether or not they are intact."""
        if not self._copies.get((sha256, maker)):  # A silo gets a masked vector only once it is in dispute.
            self._copies[sha256, maker] = self.files.copies(sha256, [maker, self.task.node_id])
        return self._copies[sha256, maker]

    def file(self, sha256: str, maker: str) -> Path | None:
        """Return a copy that has this digest, if the folder has one."""
        return next((copy.path for copy in self.copies(sha256, maker) if copy.is_intact), None)

    def sums(self, round: Round) -> list[GroupSum]:
        """Return a secure round's open sums. All checks share them, so each is unmasked once.

        Reading a value of one raises `CannotReplay` if its file is missing or unusable.
        """
        if not (self._sums and self._sums[0] is round):
            self._sums = round, open_sums(self.task, round, self._load_sum) if self.task.secure else []
        return self._sums[1]

    def _load_sum(self, sha256: str, maker: str, tensors: Sequence[Tensor]) -> Weights:
        if (file := self.file(sha256, maker)) is None:
            raise CannotReplay("there is no intact copy of a sum")
        try:
            return load_weights(file, tensors)
        except UnusableModel as fault:
            raise CannotReplay(f"a sum is unusable ({fault})") from None

    def forget_files(self) -> None:
        """Drop the look-ups of the round that has closed."""
        self._copies.clear()
        self._sums = None

    def is_inherited(self, round: Round) -> bool:
        """Whether the clients' part in this round was audited before, under the task that a repair goes back to."""
        return self.is_rereading or round.global_record.record.task_id != self.task.task_id

    def had_withdrawn(self, silo: str, block: int) -> bool:
        """Whether a silo had withdrawn by that block. The server then stops waiting for it, and it may exit."""
        return silo in self.withdrawn and self.withdrawn[silo] <= block

    def withdraw(self, is_explained: Callable[[Finding], bool]) -> None:
        """Take back the suspicions that the whole history explains. A proof is never taken back."""
        findings = self.report.findings
        findings[:] = [finding for finding in findings if finding.kind == "proof" or not is_explained(finding)]
