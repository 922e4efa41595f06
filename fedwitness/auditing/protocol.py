"""The level `protocol`, beyond the contract: what the server signed against what the rules give."""

import math
from collections.abc import Callable

from fedwitness.chaincode import records
from fedwitness.fl_nodes.round_rules import median_accuracy, summarise

from .findings import Place
from .rounds import Round

_SHOWN = 5


def check_cohort(
    task: records.Task, draw: Callable[[], list[str] | str], record: records.GlobalModel, place: Place
) -> None:
    """`draw` gives the rightful cohort, or why it cannot be had."""
    may_be_final = record.round_id > task.rounds or (record.round_id > 1 and task.stop_at_accuracy is not None)
    if may_be_final and not record.cohort:
        return
    drawn = draw()
    if isinstance(drawn, str):
        place.cannot_check("cohort", None, f"The cohort cannot be drawn again: {drawn}.")
    elif record.cohort != drawn:
        place.prove(
            "wrong-cohort",
            task.node_id,
            f"{task.node_id} signed a cohort that the task's rule and seed do not draw: "
            f"it added {_names(record.cohort, drawn)} and left out {_names(drawn, record.cohort)}.",
        )


def check_figures(task: records.Task, closed: Round | None, record: records.GlobalModel, place: Place) -> None:
    included, usable = (
        [closed.models[node_id].record for node_id in nodes] if closed else []
        for nodes in (record.included, record.usable)
    )
    figures = summarise(included) | {"median_test_accuracy": median_accuracy(usable, task)}
    wrong = [
        f"{name} {signed}, where the clients' records give {expected}"
        for name, expected in figures.items()
        if not _agree(signed := getattr(record, name), expected)
    ]
    if wrong:
        place.prove("wrong-figures", record.node_id, f"{record.node_id} signed {'; '.join(wrong)}.")


def _agree(signed: float | None, expected: float | None) -> bool:
    if isinstance(signed, float) and isinstance(expected, float):
        return math.isclose(signed, expected, rel_tol=1e-12, abs_tol=1e-12)
    return signed == expected


def _names(these: list[str], but_not: list[str]) -> str:
    names = records.in_node_order(set(these).difference(but_not))
    return ", ".join(names[:_SHOWN]) + (" and others" if len(names) > _SHOWN else "") or "nobody"
