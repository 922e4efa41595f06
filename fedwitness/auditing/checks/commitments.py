"""Notes each new commitment, and each client that trained outside its commitments."""

from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..commitments import Commitments, trained_answers
from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of


class CommitmentsCheck(Check):
    """Both are allowed, and follow a change of data or of machine. Only a disclosure can check a commitment."""

    codes = ("committed-anew", "uncommitted")
    covers = (records.Commitment,)

    def __init__(self) -> None:
        self._commitments = Commitments()
        self._noted: set[str] = set()

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        self._commitments.add(record := signed.record)
        if isinstance(record, records.Commitment):
            message = (
                f"{record.node_id} committed anew from round {record.from_round} on, with {record.num_samples} "
                "samples. Its samples, code or platform have changed, or the key behind its noise."
            )
            yield location_of(signed).note("committed-anew", record.node_id, message)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        if not context.task.commitments or context.is_inherited(round):
            return
        for client, signed in trained_answers(round).items():
            if client not in self._noted and (gap := self._commitments.gap(signed.record, round)):
                self._noted.add(client)
                message = f"No disclosure can clear {client} for this round, the first of its kind: {gap}."
                yield location_of(signed).note("uncommitted", client, message)
