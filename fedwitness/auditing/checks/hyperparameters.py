"""Notes each change to the hyperparameters that the declared schedule does not explain."""

import math
from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding
from ..replays import CannotReplay
from .base import Check, location_of


class HyperparametersCheck(Check):
    """The server may change them between rounds, as the debugger does. Each change gets one note."""

    codes = ("hyperparameters-changed", "schedule")
    covers = (records.GlobalModel,)

    def __init__(self) -> None:
        self._factor: float | None = None
        self._is_unchecked = False

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        server, record, at = context.task.node_id, signed.record, location_of(signed)
        factor_before, self._factor = self._factor, None
        try:
            if context.task.schedule:
                self._factor = context.replays.schedule.run(lambda s: s.learning_rate_factor(record.round_id))
        except CannotReplay as error:
            if not self._is_unchecked:
                yield at.unchecked("schedule", None, f"The learning rates cannot be checked: {error}.")
            self._is_unchecked = True
        if not last:
            return
        before, asked = last.global_record.record.hyperparameters, record.hyperparameters
        due: dict[str, Any] = dict(before)
        rate_before, rate, schedule_says = before.get("learning_rate"), asked.get("learning_rate"), ""
        if context.task.schedule and isinstance(rate_before, int | float) and isinstance(rate, int | float):
            # From the round before, so that a rate which was changed once can follow the schedule again.
            scheduled = rate_before * self._factor / factor_before if self._factor and factor_before else rate
            due["learning_rate"] = rate if math.isclose(rate, scheduled, rel_tol=1e-9) else scheduled
            if due["learning_rate"] != rate:
                schedule_says = f" The schedule gives a learning rate of {scheduled:.6g}."
        if asked != due:
            message = f"{server} changed the hyperparameters from {before} to {asked}.{schedule_says}"
            yield at.note("hyperparameters-changed", server, message)
