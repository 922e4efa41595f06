"""Notes each withdrawal, and checks that the tasks after it hold nothing of that silo."""

from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.task_ids import series_of
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.lineage import Lineage, Participation

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, location_of, some_names

# With one of these, a model or a scaling may hold more than its record lists.
_UNCONFIRMED = ("wrong-aggregate", "wrong-inclusion", "wrong-encoding", "wrong-start", "aggregate", "pruned")


class SuccessionCheck(Check):
    """The contract verifies that a task lists all who have withdrawn. This follows its model and scaling back."""

    codes = ("withdrawal", "withdrawal-pending", "withdrawal-ignored", "withdrawn", "follows")
    covers = (records.Withdrawal,)

    def __init__(self) -> None:
        self._has_ignored = False

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        record, at = signed.record, location_of(signed)
        if isinstance(record, records.Task):
            context.participation[record.task_id] = Participation(record)
            if record.follows:
                yield from _check_start(record, record.follows, at, context)
        elif isinstance(record, records.Withdrawal):
            context.withdrawn[silo := record.member_id] = signed.block
            who = "It signed that itself" if silo == record.node_id else f"{record.node_id} signed that for it"
            yield at.note("withdrawal", silo, f"{silo} has withdrawn from the consortium. {who}.")

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        task, record = context.task, signed.record
        context.participation[task.task_id].add(record)
        back = set(record.cohort).intersection(task.follows.withdrawn) if task.follows else ()
        if back and not self._has_ignored:
            self._has_ignored = True
            message = f"{task.node_id} drew {some_names(back)}, which had withdrawn, for round {record.round_id}."
            yield location_of(signed).proof("withdrawal-ignored", task.node_id, message)

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        task, known = context.task, context.participation
        if any(other.task.follows and other.task.follows.task_id == task.task_id for other in known.values()):
            return
        inside = _lineage(context).contributors(task.task_id, known[task.task_id].newest) if context.withdrawn else ()
        if pending := [silo for silo in context.withdrawn if silo in inside]:
            message = f"The newest model still holds what {some_names(pending)} added. No task has followed yet."
            yield Location().note("withdrawal-pending", None, message)
        elif task.follows and task.follows.withdrawn and not self._has_ignored:
            yield from self._conclude(task, task.follows, context)

    def _conclude(self, task: records.Task, follows: records.Follows, context: AuditContext) -> Iterator[Finding]:
        """Say what the newest task's model comes from, if that rules out the withdrawn silos."""
        lineage, gone = _lineage(context), some_names(follows.withdrawn)
        if not lineage.contributors(task.task_id, context.participation[task.task_id].newest).isdisjoint(
            follows.withdrawn
        ):
            return
        origin, first = lineage.origin(task.task_id), context.participation[series_of(task.task_id)].task
        if doubt := _doubt(origin, first, follows.withdrawn, context) or _unconfirmed(origin, context):
            yield Location().unchecked("withdrawn", task.node_id, f"Something of {gone} may be left: {doubt}.")
            return
        if start := origin.start_from:
            weights = f"the file {start.name!r}, which is older than the consortium"
        elif origin.follows and origin.follows.fresh:
            weights = "a new model, which each silo built from its seed too before it joined"
        else:
            weights = f"the first model of {origin.task_id}"
        scaling = f"the data of {some_names(origin.survey.silos)}" if origin.survey else "the server's own data"
        message = (
            f"Nothing of {gone} is left in the newest model of {task.task_id}. It goes back to {weights}. "
            f"Its scaling is from {scaling}, and no round on the way drew a silo that has withdrawn."
        )
        yield Location().note("withdrawn", None, message)


def _unconfirmed(origin: records.Task, context: AuditContext) -> str | None:
    """Say why the records since `origin` cannot be taken at their word, if so."""
    tasks, report = list(context.participation), context.report
    since = set(tasks[tasks.index(origin.task_id) :])
    for found in (*report.findings, *report.unchecked):
        if found.task_id in since and found.code in _UNCONFIRMED:
            return f"the audit could not confirm each model of {found.task_id} ({found.code})"
    return None


def _check_start(
    task: records.Task, follows: records.Follows, at: Location, context: AuditContext
) -> Iterator[Finding]:
    parent = task.parent
    origin = f"the model that opened round {parent.round_id} of {parent.task_id}" if parent else "a model of its own"
    yield at.note("follows", None, f"{task.task_id} follows {follows.task_id}, and starts from {origin}.")
    if inside := _lineage(context).contributors(task.task_id, 1).intersection(follows.withdrawn):
        message = (
            f"{some_names(inside)} had withdrawn, but went into the model or scaling that {task.task_id} starts from."
        )
        yield at.proof("withdrawal-ignored", task.node_id, message)


def _doubt(origin: records.Task, first: records.Task, withdrawn: list[str], context: AuditContext) -> str | None:
    """Say what the ledger cannot show about the task that a model goes back to. `first` is the consortium's first."""
    if not origin.follows:
        return None
    start = origin.start_from
    if start and not (first.start_from and start.first_model_sha256 == first.start_from.first_model_sha256):
        return f"{origin.task_id} starts from {start.name!r}, and nothing shows what that was trained on"
    surveys = (part.task.survey for part in context.participation.values())
    if not origin.survey and any(survey and set(survey.silos) & set(withdrawn) for survey in surveys):
        return f"the silos did not agree on the scaling of {origin.task_id}, as they had before"
    return None


def _lineage(context: AuditContext) -> Lineage:
    return Lineage(context.participation.__getitem__)
