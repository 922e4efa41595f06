"""Audits a folder, chooses one of its finished tasks, and gathers the history of that task's final model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed
from fedwitness.fl_nodes.weights import Weights

from .. import api
from ..auditing.findings import AuditReport, Finding
from ..errors import DamagedLedger, InputError, suggestion
from ..inference.models import batch_size_of
from ..runs.entries import Entry
from ..runs.folder import PathLike, RunFolder
from ..runs.models import global_model, global_record
from ..runs.timeline import Timeline
from .description import FORMAT, AuditSummary, Description, Found, OnnxFile, Origin, spelled_out, task_format

WITHDRAWAL = "withdrawal"


@dataclass(frozen=True)
class History:
    """A finished task and those that it started from, up to its end. Whatever the ledger gained later is not in it."""

    timeline: Timeline
    finish: Signed[records.Finish]
    #: The audit's proofs, suspicions and unchecked entries that concern these rounds.
    findings: list[Finding]

    @property
    def task(self) -> records.Task:
        return self.timeline.task

    @property
    def audit(self) -> AuditSummary:
        counts = Counter((finding.kind, finding.code, finding.node_id) for finding in self.findings)
        report = AuditReport()
        report.add(*self.findings)
        found = [Found.model_validate(dict(zip(Found.model_fields, (*key, n), strict=True))) for key, n in counts.items()]
        return AuditSummary(verdict=report.verdict, findings=found)

    @cached_property
    def origin(self) -> Origin:
        created = next(signed for signed in self.timeline.entries if signed.record is self.task)
        ids = {"task_id": self.task.task_id, "task_tx_id": created.tx_id, "finish_tx_id": self.finish.tx_id}
        return Origin(**ids, sha256=self.finish.record.sha256)

    def weights(self) -> Weights:
        """Load and verify the whole final model."""
        return global_model(self.timeline, global_record(self.timeline))

    def description(self, weights_sha256: str, onnx: OnnxFile | None = None) -> Description:
        task = self.task
        return Description(
            format=FORMAT,
            origin=self.origin,
            targets=task.targets,
            **spelled_out(task_format(task.model, task.targets, None)),
            weights_sha256=weights_sha256,
            onnx=onnx,
            audit=self.audit,
            objective=task.objective,
            batch_size=batch_size_of(self.timeline),
            model=task.model,
        )


class AuditedLedger:
    """A folder's ledger, read once by the audit. Raises `DamagedLedger` if a block or a file was changed."""

    def __init__(self, run: PathLike, checkpoint: PathLike | None, rules: Sequence[Any], secret: PathLike | None) -> None:
        self._entries: list[Entry] = []
        self._report = api.audit(run, checkpoint, rules=rules, secret=secret, see=self._entries.append)
        self._folder = RunFolder.existing(run)
        for finding in self._report.findings:
            if finding.kind == "proof" and finding.node_id is None:
                raise DamagedLedger(f"{self._folder.path} is damaged. {finding.message} Audit it.")
        for finding in self._report.unchecked:
            if finding.code == "audit-failed":
                raise InputError(finding.message)
        signed = [entry.signed for entry in self._entries]
        self.tasks = {s.record.task_id: s.record for s in signed if isinstance(s.record, records.Task)}
        self.finishes = {s.record.task_id: s for s in signed if isinstance(s.record, records.Finish)}

    def last_finished(self) -> str:
        """Return the id of the task to export by default."""
        path = self._folder.path
        if not self.finishes:
            raise InputError(f"no task in {path} has finished, so there is no final model. Resume it, or wait for it.")
        last = next(reversed(self.finishes))
        if self.finishes[last].record.reason == WITHDRAWAL:
            raise InputError(
                f"the task {last} ended because a silo withdrew, so its model still holds that silo's contribution. "
                "Wait for the next task, which trains without it."
            )
        for task in self._after(last):
            if task.repairs:
                raise InputError(
                    f"{task.task_id} trains {task.repairs.task_id} again without {', '.join(task.repairs.without or ())}"
                    f", and has not finished. Let it finish, or export the model with them: --task {last}"
                )
        return last

    def notes_on(self, task_id: str) -> list[str]:
        """Say what the ledger shows of a task's model that its own history does not."""
        later = [task.task_id for task in self._after(task_id)]
        ended = [name for name in (task_id, *later) if name in self.finishes]
        notes = [f"The ledger has later tasks: {', '.join(later)}."] * bool(later)
        return notes + [
            f"{name} ended because a silo withdrew. This model may still hold that silo's contribution."
            for name in ended
            if self.finishes[name].record.reason == WITHDRAWAL
        ]

    def history(self, task_id: str) -> History:
        if task_id not in self.tasks:
            raise InputError(f"the ledger has no task {task_id!r:.70}. {suggestion(task_id, self.finishes)}")
        if task_id not in self.finishes:
            raise InputError(f"the task {task_id} has not finished, so it has no final model")
        finish, timeline, last_rounds = self.finishes[task_id], Timeline(self._folder), self._last_rounds(task_id)
        for entry in self._entries:
            if entry.transaction.record.task_id in last_rounds:
                timeline.see(entry)
            if entry.transaction.tx_id == finish.tx_id:
                break
        findings = [
            finding
            for finding in (*self._report.findings, *self._report.unchecked)
            if finding.task_id is None or (finding.round_id or 0) <= last_rounds.get(finding.task_id, -1)
        ]
        return History(timeline, finish, findings)

    def _after(self, task_id: str) -> list[records.Task]:
        return list(self.tasks.values())[list(self.tasks).index(task_id) + 1 :]

    def _last_rounds(self, task_id: str) -> dict[str, int]:
        """Map the task, and each that it descends from, to the last of its rounds that the model went through."""
        task, last = self.tasks[task_id], {task_id: records.MAX_ROUNDS + 1}
        while (parent := task.parent) and parent.task_id in self.tasks:
            last[parent.task_id], task = parent.round_id - (not task.repairs), self.tasks[parent.task_id]
        return last
