"""Checks each round's cohort by drawing it again."""

from collections.abc import Iterator

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding
from ..replays import CannotReplay
from .base import Check, location_of, some_names


class CohortCheck(Check):
    """The task's selector and seed must give the cohort that the server signed."""

    codes = ("wrong-cohort", "cohort")
    covers = (records.GlobalModel,)

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        task, record, at = context.task, signed.record, location_of(signed)
        may_stop = record.on_withdrawal or task.stop_at_accuracy is not None or task.stop_at is not None
        if not record.cohort and (record.round_id > task.rounds or (last and may_stop)):
            return
        replay, members = context.replays.selection, context.members
        included = last.local_records(last.included) if last else []
        try:
            drawn = replay.run(
                lambda strategy: strategy.sample_clients(record.round_id, members, included, record.favoured)
            )
            if drawn != record.cohort:
                replay.require_certain(repr(drawn))
                added, left_out = set(record.cohort).difference(drawn), set(drawn).difference(record.cohort)
                yield at.proof(
                    "wrong-cohort",
                    task.node_id,
                    f"{task.node_id} signed a cohort that the task's rule and seed do not draw: "
                    f"it added {some_names(added)} and left out {some_names(left_out)}.",
                )
        except CannotReplay as error:
            replay.miss()
            yield at.unchecked("cohort", None, f"The cohort cannot be drawn again: {error}.")
