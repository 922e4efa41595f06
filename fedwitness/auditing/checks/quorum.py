"""Checks that the server skipped exactly the rounds that had too few models."""

from collections.abc import Iterator

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round

from ..context import AuditContext
from ..findings import Finding
from .base import Check, closing_of


class QuorumCheck(Check):
    """Compares the usable models, by the server's own record, with the task's `min_clients`."""

    codes = ("wrong-quorum",)
    covers = (records.GlobalModel,)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        task, (closing, at) = context.task, closing_of(round)
        usable, held_back = len(closing.usable), sum(why == "too-few-clients" for why in closing.excluded.values())
        if usable >= task.min_clients:
            is_right = not held_back and closing.skipped == (None if closing.included else "by-rule")
        else:
            is_right = usable == held_back and closing.skipped == "too-few-clients"
        if not is_right:
            yield at.proof(
                "wrong-quorum",
                task.node_id,
                f"By its own record {task.node_id} had {usable} usable models of {task.min_clients} needed; "
                f"yet it included {len(closing.included)} and marked the round as "
                f"{'skipped' if closing.skipped else 'not skipped'}.",
            )
