"""Notes a task that has not finished, trained nothing, or stopped on a score which only the server has seen."""

import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, location_of


class FinishCheck(Check):
    """The contract verifies that the signed score meets the stop rule. The note sets the clients' scores beside it."""

    codes = ("unfinished", "stopped-on-score", "nothing-trained")
    covers = (records.Finish,)

    def __init__(self) -> None:
        self._has_finished = self._has_trained = False
        self._client_scores: list[float] = []

    def on_round(self, round: Round, context: AuditContext) -> Iterable[Finding]:
        self._client_scores = [r.test_score for r in round.local_records(round.usable) if r.test_score is not None]
        self._has_trained |= bool(round.included)
        return ()

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        task, record = context.task, signed.record
        if isinstance(record, records.Task | records.Finish):
            self._has_finished = isinstance(record, records.Finish)
        if isinstance(record, records.Finish) and not self._has_trained:
            message = (
                f"No round of {task.task_id} included a client, so the final model is the one that it started from."
            )
            yield location_of(signed).note("nothing-trained", None, message)
        if isinstance(record, records.Finish) and record.reason == "score" and not task.score_every:
            message = (
                f"{task.node_id} stopped after round {record.round_id - 1} of {task.rounds}. It claims that "
                f"{task.metric} reached {record.score:.4g}, where the task asks for {task.stop_at:.4g}."
            )
            if self._client_scores:
                message += (
                    f" The median of the clients' own last scores is {statistics.median(self._client_scores):.4g}."
                )
            elif task.secure:
                message += " Secure aggregation hides the clients' own scores, so nothing bears that out."
            yield location_of(signed).note("stopped-on-score", task.node_id, message)

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        if not self._has_finished:
            message = (
                f"Task {context.task.task_id} has not finished: it is running, was stopped, or lost its last blocks."
            )
            yield Location().note("unfinished", None, message)
