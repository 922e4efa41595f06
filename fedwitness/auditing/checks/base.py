"""What a check is."""

from collections.abc import Iterable
from typing import Any, ClassVar

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding, Location

_MOST_NAMES = 5


class Check:
    """Looks at one aspect of a task's history, and yields findings. Override the hooks that you need.

    Each task gets a new instance. A repair's instance first reads the parent's records, up to the repaired round.
    For a global record the hooks run in the order `on_record`, `on_round`, `on_open`.
    """

    #: Every code that it may yield.
    codes: ClassVar[tuple[str, ...]] = ()
    #: The types of record that it verifies. A record of a type that no check covers is unchecked.
    covers: ClassVar[tuple[type[records.Record], ...]] = ()

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterable[Finding]:
        """Called with each record that the contract accepted, in ledger order. The task's own is the first."""
        return ()

    def on_round(self, round: Round, context: AuditContext) -> Iterable[Finding]:
        """Called when a round has closed, so it has its `closing_record`."""
        return ()

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterable[Finding]:
        """Called with each global record, as the opening of the next round. `last` is the round that it closed."""
        return ()

    def on_unclosed(self, round: Round, context: AuditContext) -> Iterable[Finding]:
        """Called before `on_end` if the ledger ends in a round that no record closes."""
        return ()

    def on_end(self, context: AuditContext) -> Iterable[Finding]:
        """Called after the ledger's last block, whether or not the task has finished."""
        return ()


def location_of(signed: Signed[Any]) -> Location:
    """Return a record's block, and its round if it has one."""
    return Location(getattr(signed.record, "round_id", None), signed.block)


def closing_of(round: Round) -> tuple[records.GlobalModel, Location]:
    """Return the record that closed a round, and where findings about that close belong."""
    assert round.closing_record
    return round.closing_record.record, Location(round.number, round.closing_record.block)


def some_names(clients: Iterable[str]) -> str:
    """Name the first few of these clients, for a message."""
    names = records.in_node_order(clients)
    return ", ".join(names[:_MOST_NAMES]) + (" and others" if len(names) > _MOST_NAMES else "") or "nobody"


def answer_of(round: Round, client: str) -> Signed[Any] | None:
    """Return a client's model record, key or decline, if the round has one."""
    return round.models.get(client) or round.keys.get(client) or round.declines.get(client)
