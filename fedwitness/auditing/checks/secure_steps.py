"""Checks the server's requests in a secure round against the replies that it says it read."""

import itertools
from collections.abc import Iterator

from fedwitness.chaincode import records
from fedwitness.chaincode.transactions.phase_records import REPLIES, REQUESTS
from fedwitness.fl_nodes.algorithms.secure.steps import is_confirmed
from fedwitness.fl_nodes.history import Round

from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of


class SecureStepsCheck(Check):
    """A sum may be unmasked only if it has enough clients, and all of them have confirmed it."""

    codes = ("wrong-quorum", "unconfirmed-sum")
    covers = (*REQUESTS, *REPLIES)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        server, terms = context.task.node_id, context.task.secure
        for steps in round.steps.values():
            for last, step in itertools.pairwise(steps):
                if terms and isinstance(request := step.request.record, records.UnmaskRequest):
                    at = location_of(step.request)
                    if len(request.clients) < terms.min_clients:
                        yield at.proof("wrong-quorum", server, f"{server} asked to unmask too small a sum.")
                    if not is_confirmed(last):
                        yield at.proof("unconfirmed-sum", server, f"{server} asked to unmask an unconfirmed sum.")
