"""Audits a folder, chooses one of its finished tasks, and gathers the history of that task's final model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.task_ids import nth_task, number_of, series_of
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.lineage import Lineage, Participation
from fedwitness.fl_nodes.weights import Weights

from .. import api
from ..auditing.findings import AuditReport, Finding
from ..errors import DamagedLedger, InputError, suggestion
from ..forensics.run_data import with_encoding_of_data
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

    @cached_property
    def rounds(self) -> list[Round]:
        """The rounds that the model went through, those of earlier tasks included."""
        task, rounds = self.task, self.timeline.rounds
        while (parent := task.parent) and parent.task_id in self.timeline.tasks:
            if not task.repairs:  # A repair's own rounds start with its parent's.
                rounds = [*self.timeline.lines[parent.task_id][: parent.round_id - 1], *rounds]
            task = self.timeline.tasks[parent.task_id]
        return rounds

    @property
    def audit(self) -> AuditSummary:
        counts = Counter((finding.kind, finding.code, finding.node_id) for finding in self.findings)
        report = AuditReport()
        report.add(*self.findings)
        found = [
            Found.model_validate(dict(zip(Found.model_fields, (*key, n), strict=True))) for key, n in counts.items()
        ]
        return AuditSummary(verdict=report.verdict, findings=found)

    @cached_property
    def origin(self) -> Origin:
        created = next(signed for signed in self.timeline.entries if signed.record is self.task)
        ids = {"task_id": self.task.task_id, "task_tx_id": created.tx_id, "finish_tx_id": self.finish.tx_id}
        return Origin(**ids, sha256=self.finish.record.sha256)

    @cached_property
    def model(self) -> records.ModelSpec:
        """The task's model. An early ledger does not say how inputs are encoded, so the run's data must."""
        if self.task.app:
            raise InputError("a Flower app keeps its model's code to itself. fedwitness.load_model gives the weights.")
        if (model := self.task.model).encoding and model.input_shape:
            return model
        return with_encoding_of_data(model, self.timeline.folder)

    def weights(self) -> Weights:
        """Load and verify the whole final model."""
        return global_model(self.timeline, global_record(self.timeline))

    def description(self, weights_sha256: str, onnx: OnnxFile | None = None) -> Description:
        task = self.task
        return Description(
            format=FORMAT,
            origin=self.origin,
            targets=task.targets,
            **spelled_out(task_format(self.model, task.targets, None)),
            weights_sha256=weights_sha256,
            onnx=onnx,
            audit=self.audit,
            objective=task.objective,
            batch_size=batch_size_of(self.timeline),
            model=self.model,
        )


class AuditedLedger:
    """A folder's ledger, read once by the audit. Raises `DamagedLedger` if a block or a file was changed."""

    def __init__(
        self, run: PathLike, checkpoint: PathLike | None, rules: Sequence[Any], secret: PathLike | None
    ) -> None:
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
        if silos := self._withdrawn_in(last):
            raise InputError(
                f"the model of {last}, the last task that finished, still holds the contribution of {silos}, which "
                "withdrew. Wait for the next task, which trains without it."
            )
        for task in self._after(last):
            if task.repairs:
                without = ", ".join(task.repairs.without or ())
                raise InputError(
                    f"{task.task_id} repairs {task.repairs.task_id} without {without}, and has not finished. "
                    f"Let it finish, or export the model from before the repair with --task {last}"
                )
        return last

    def notes_on(self, task_id: str) -> list[str]:
        """Say what the ledger shows of a task's model that its own history does not."""
        later, silos = ", ".join(task.task_id for task in self._after(task_id)), self._withdrawn_in(task_id)
        notes = [f"The ledger has later tasks: {later}."] * bool(later)
        return notes + [f"This model still holds the contribution of {silos}, which withdrew."] * bool(silos)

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
            if finding.task_id is None or (finding.round_id or 0) <= last_rounds.get(_task_of(finding.task_id), -1)
        ]
        return History(timeline, finish, findings)

    def _withdrawn_in(self, task_id: str) -> str:
        """Name the silos that have withdrawn, then or later, and whose data went into a task's final model."""
        parts, withdrawals = {name: Participation(task) for name, task in self.tasks.items()}, []
        for record in (entry.transaction.record for entry in self._entries):
            if isinstance(record, records.GlobalModel):
                parts[record.task_id].add(record)
            elif isinstance(record, records.Withdrawal) and series_of(record.task_id) == series_of(task_id):
                withdrawals.append(record)
        finish = self.finishes[task_id].record
        held = Lineage(parts.__getitem__).contributors(task_id, finish.round_id)
        held |= {one.member_id for one in withdrawals if one.task_id == task_id and finish.reason == WITHDRAWAL}
        return ", ".join(records.in_node_order(held.intersection(one.member_id for one in withdrawals)))

    def _after(self, task_id: str) -> list[records.Task]:
        return list(self.tasks.values())[list(self.tasks).index(task_id) + 1 :]

    def _last_rounds(self, task_id: str) -> dict[str, int]:
        """Map the task, and each that it descends from, to the last of its rounds that the model went through."""
        task, last = self.tasks[task_id], {task_id: records.MAX_ROUNDS + 1}
        while (parent := task.parent) and parent.task_id in self.tasks:
            last[parent.task_id], task = parent.round_id - (not task.repairs), self.tasks[parent.task_id]
        return last


def _task_of(task_or_survey: str) -> str:
    return nth_task(series_of(task_or_survey), number_of(task_or_survey))
