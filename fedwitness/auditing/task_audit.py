"""Follows one task's accepted transactions, and runs each check when its evidence is complete."""

from functools import partial
from typing import get_args

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster
from fedwitness.fl_nodes.defenses.faults import Localiser

from .aggregation import AggregationReplay, check_first_model
from .behaviour.attendance import Attendance
from .behaviour.claims import Claims
from .behaviour.updates import Updates
from .exclusions import check_exclusions, check_repair
from .files import ModelFiles
from .findings import AuditReport, Place
from .protocol import check_cohort, check_figures
from .pruning import Pruning
from .replays import CohortReplay, Supplied
from .rounds import Published, Round


class TaskAudit:
    """It holds one round, and a little about each client. Only under a user's own rule does it keep old records."""

    _round: Round
    #: In a repair, until it has closed that round again: the record by which its parent did.
    first_close: records.GlobalModel | None = None

    def __init__(
        self,
        task: records.Task,
        files: ModelFiles,
        supplied: Supplied,
        report: AuditReport,
        *,
        sees_behaviour: bool = True,
    ) -> None:
        self._files = files
        self._cohorts = CohortReplay(task, supplied)
        self._aggregation = AggregationReplay(task, supplied, files)
        self._localiser = Localiser()
        self.go_on_as(task, report, sees_behaviour=sees_behaviour)

    def go_on_as(self, task: records.Task, report: AuditReport, *, sees_behaviour: bool = True) -> None:
        """A repair has its parent's rules, so these keep what they remember."""
        self.task = task
        self._report = report
        self._sees_behaviour = sees_behaviour
        self._roster = Roster(task)
        self._attendance, self._claims, self._updates = Attendance(), Claims(), Updates(task, self._localiser)
        self._pruning = Pruning(task, report)
        self.finished = False

    def see(self, record: records.Record, block: int) -> None:
        match record:
            case records.Admission() | records.Removal():
                self._see_change(record, block)
            case records.GlobalModel():
                self._see_global(record, block)
            case records.LocalModel():
                file = self._files.locate(record, self.task.node_id, Place(self._report, record.round_id, block))
                self._round.models[record.node_id] = Published(record, block, file)
                self._round.answered_in[record.node_id] = block
            case records.Decline():
                self._see_decline(record, block)
            case records.Finish():
                self.finished = True

    def conclude(self) -> None:
        """Patterns show only over the whole history."""
        self._attendance.conclude(self._report)
        self._claims.conclude()
        self._updates.conclude()
        self._pruning.conclude(self.finished)

    def _see_change(self, record: records.Admission | records.Removal, block: int) -> None:
        self._roster.change(record)
        verb, client = (
            ("admitted", record.member.node_id)
            if isinstance(record, records.Admission)
            else ("removed", record.member_id)
        )
        Place(self._report, block=block).note("members-changed", client, f"{record.node_id} {verb} {client}.")

    def _see_global(self, record: records.GlobalModel, block: int) -> None:
        task = self.task
        opening = Place(self._report, record.round_id, block)
        published = Published(record, block, self._files.locate(record, task.node_id, opening))
        if record.round_id == 1:
            check_figures(task, None, record, opening)
            check_first_model(task, published, opening)
        else:
            closing = Place(self._report, record.round_id - 1, block)
            check_figures(task, self._round, record, closing)
            check_exclusions(task, self._round, record, closing)
            if self.first_close:
                check_repair(self.first_close, record, closing)
                self.first_close = None
            self._aggregation.check(self._round, published, closing)
            if self._sees_behaviour and self._round.opening.record.task_id == task.task_id:
                self._see_behaviour(record, closing)
            elif self._localiser.first is None:  # A repair's rounds are measured against its parent's first.
                Updates(task, self._localiser).see(self._round.opening, self._models, Place(AuditReport()))
            if record.hyperparameters != (before := self._round.opening.record.hyperparameters):
                message = f"{task.node_id} changed the hyperparameters from {before} to {record.hyperparameters}."
                opening.note("hyperparameters-changed", task.node_id, message)
        included = [self._round.models[node_id].record for node_id in record.included]
        check_cohort(task, partial(self._cohorts.draw, self._roster, record, included), record, opening)
        self._round = Round(published)
        self._pruning.see_opening(record.round_id)

    @property
    def _models(self) -> list[Published[records.LocalModel]]:
        return [self._round.models[node_id] for node_id in records.in_node_order(self._round.models)]

    def _see_behaviour(self, record: records.GlobalModel, closing: Place) -> None:
        models = self._models
        self._attendance.see(self._round, record, closing)
        self._claims.see(models, closing)
        self._updates.see(self._round.opening, models, closing)

    def _see_decline(self, record: records.Decline, block: int) -> None:
        self._round.declines[record.node_id] = record.reason
        self._round.answered_in[record.node_id] = block
        if record.reason in get_args(records.TransferFault):
            Place(self._report, record.round_id, block).suspect(
                "download-failed",
                record.node_id,
                f"{record.node_id} says that the global model did not reach it ({record.reason}). "
                "The network, the client or the server may be at fault.",
            )
