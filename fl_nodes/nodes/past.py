"""The rounds that a server goes through again, to bring its rules to where they stood."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster
from fedwitness.ledger_gateway.client import GatewayClient

from .collection import RoundResults
from .task_view import TaskView


@dataclass(frozen=True)
class PastRound:
    """`harvest` is what the server had in hand before any rule ran. A round that is still open has an empty one."""

    opening: records.GlobalModel
    roster: Roster
    harvest: RoundResults


def harvest_of(closing: records.GlobalModel, models: Mapping[str, records.LocalModel]) -> RoundResults:
    usable = set(closing.usable)
    unusable = {client: why for client, why in closing.excluded.items() if client not in usable}
    return RoundResults([models[client] for client in closing.usable], unusable)


def rounds_on_ledger(view: TaskView, line: GatewayClient, first: int, last: int) -> Iterator[PastRound]:
    """One at a time, up to the round `last`, which is open."""
    opening, roster = view.opened(line, first), Roster(view.task)
    for round_id in range(first, last + 1):
        for change in view.changes[roster.changes : opening.membership]:
            roster.change(change)
        if round_id == last:
            yield PastRound(opening, roster, RoundResults())
            return
        closing = view.opened(line, round_id + 1)
        yield PastRound(opening, roster, harvest_of(closing, view.local_models(line, round_id)))
        opening = closing
