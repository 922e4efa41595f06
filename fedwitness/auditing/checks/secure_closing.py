"""Checks that the record which closes a secure round says of each client what the round's steps do."""

from collections.abc import Iterator

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.steps import exclusions
from fedwitness.fl_nodes.algorithms.secure.sums import IMPOSSIBLE
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.round_rules import fault_in_metadata

from ..attempts import attempts_of
from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, closing_of, some_names

_LIMITS = (
    "The clients' updates and figures were summed securely, so the checks of single ones cannot exist: for empty, "
    "outlying, faulty, copied or stale updates, and for implausible accuracies or sample counts. A client that sends "
    "junk is not found."
)
_WITHOUT_VECTORS = (
    " {} of the {} masked vectors are not here. Their sums were checked by the clients' signed tags, and a client "
    "could cover a false sum with a false tag. That equals sending another update."
)


class SecureClosingCheck(Check):
    """Also tells the reader what the audit of a secure task cannot see."""

    codes = ("wrong-roster", "wrong-inclusion", "false-exclusion", "impossible-sum", "secure-aggregation")
    covers = (records.GlobalModel, records.MaskKey)

    def __init__(self) -> None:
        self._vectors = self._absent_vectors = 0

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        if not (terms := context.task.secure):
            return
        server, (closing, at), sums = context.task.node_id, closing_of(round), context.sums(round)
        due: dict[str, str] = {c: why for steps in round.steps.values() for c, why in exclusions(steps, terms).items()}
        due |= {client: "summed" for one in sums for client in one.clients}
        recorded: dict[str, str] = {**closing.excluded, **dict.fromkeys(closing.usable, "summed")}
        for client in round.global_record.record.cohort:
            if (said := recorded[client]) == due.get(client):
                continue
            if said == "summed":
                message = f"{server} counted the update of {client}, which is in no open sum."
                yield at.proof("wrong-inclusion", server, message)
            elif client in due:
                message = f"{server} excluded {client} as {said}, where its own steps have it as {due[client]}."
                yield at.proof("false-exclusion", server, message)
            elif said not in (*records.UNREAD, "declined", _fault_in_key(client, round, context)):
                message = f"{server} read the key of {client}, and left it out of every roster ({said}) without cause."
                yield at.proof("wrong-roster", server, message)
        for one in sums:
            if closing.excluded.get(one.clients[0]) == f"filtered:{IMPOSSIBLE}":
                message = f"The sum of {some_names(one.clients)} was left out as one that honest clients cannot make."
                yield at.note("impossible-sum", None, f"{message} Nothing shows which of them sent junk.")
        for attempt in attempts_of(round):
            self._vectors += len(vectors := attempt.vectors)
            self._absent_vectors += sum(not context.file(vector.sha256, c) for c, vector in vectors.items())

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        if context.task.secure:
            more = _WITHOUT_VECTORS.format(self._absent_vectors, self._vectors) if self._absent_vectors else ""
            yield Location().note("secure-aggregation", None, _LIMITS + more)


def _fault_in_key(client: str, round: Round, context: AuditContext) -> str | None:
    return fault_in_metadata(round.keys[client].record, context.task) if client in round.keys else None
