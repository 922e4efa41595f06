"""Notes each repair, and checks it against the round that it closes again."""

from collections.abc import Iterator
from typing import Any, get_args

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, closing_of

_MOST_NAMES = 10


class RepairCheck(Check):
    """A repair fetches nothing, so it may not call a model lost that the server had when it first closed the round."""

    codes = ("repair", "false-exclusion")
    covers = (records.Task,)

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        task = signed.record
        if isinstance(task, records.Task) and (repairs := task.repairs) and context.parent:
            barred = {member.node_id for member in context.parent.members} - {member.node_id for member in task.members}
            yield Location(repairs.round_id, signed.block).note(
                "repair",
                task.node_id,
                f"{task.task_id} closes round {repairs.round_id} of {repairs.task_id} again without "
                f"{_names(repairs.without or [])}, and bars {_names(records.in_node_order(barred))} from later rounds. "
                f"Its reason: {repairs.reason}",
            )

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        if not context.repaired or context.repaired.number != round.number:
            return
        (first, _), (closing, at) = closing_of(context.repaired), closing_of(round)
        for client in first.usable:
            if (reason := closing.excluded.get(client)) in ("absent", *get_args(records.TransferFault)):
                message = f"{closing.node_id} excluded {client} as {reason}, but had its model in {first.task_id}."
                yield at.proof("false-exclusion", closing.node_id, message)


def _names(clients: list[str]) -> str:
    more = f" and {len(clients) - _MOST_NAMES} more" if len(clients) > _MOST_NAMES else ""
    return ", ".join(clients[:_MOST_NAMES]) + more or "nobody"
