"""Checks the averages in each global record against the clients' records, or against the secure sums."""

import math
from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.sums import mean_figures
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.round_rules import median_accuracy, summarise

from ..context import AuditContext
from ..findings import Finding, Location
from ..replays import CannotReplay
from .base import Check, closing_of, location_of


class FiguresCheck(Check):
    """Recomputes the sample count, the averaged accuracies and loss, and the median accuracy."""

    codes = ("wrong-figures",)
    covers = (records.GlobalModel,)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        figures = _figures(round.local_records(round.included), round.local_records(round.usable), context.task)
        if context.task.secure:
            figures = _summed_figures(round, context)
        return _compare(figures, *closing_of(round))

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        if last is None:
            yield from _compare(_figures([], [], context.task), signed.record, location_of(signed))


def _figures(
    included: list[records.LocalModel], usable: list[records.LocalModel], task: records.Task
) -> dict[str, Any]:
    return summarise(included) | {"median_test_accuracy": median_accuracy(usable, task)}


def _summed_figures(round: Round, context: AuditContext) -> dict[str, Any]:
    included = set(round.included)
    sums = [one for one in context.sums(round) if included.intersection(one.clients)]
    try:
        figures = mean_figures(sums)
    except CannotReplay:  # The checks of the sum's file report that.
        figures = {"num_samples": sum(one.num_samples for one in sums)}
    return figures | {"median_test_accuracy": None}


def _compare(figures: dict[str, Any], record: records.GlobalModel, at: Location) -> Iterator[Finding]:
    wrong = [
        f"{name} {signed}, where the clients' records give {expected}"
        for name, expected in figures.items()
        if not _agree(signed := getattr(record, name), expected)
    ]
    if wrong:
        yield at.proof("wrong-figures", record.node_id, f"{record.node_id} signed {'; '.join(wrong)}.")


def _agree(signed: float | None, expected: float | None) -> bool:
    if isinstance(signed, float) and isinstance(expected, float):
        return math.isclose(signed, expected, rel_tol=1e-12, abs_tol=1e-12)
    return signed == expected
