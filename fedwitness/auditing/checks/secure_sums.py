"""Checks each sum of a secure round against its own tag and, where they are at hand, against the masked vectors."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.encoding import Layout
from fedwitness.fl_nodes.algorithms.secure.primitives import Words
from fedwitness.fl_nodes.algorithms.secure.steps import fault_in_reply
from fedwitness.fl_nodes.algorithms.secure.tags import challenge_of, is_in_range, tag_of
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.weights import UnusableModel

from ..attempts import Attempt, attempts_of
from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of, some_names


class SecureSumsCheck(Check):
    """Looks at every attempt, whether or not its sum was opened. It needs no seed, and unmasks nothing."""

    codes = ("wrong-sum", "wrong-tag", "wrong-vector", "wrong-inclusion", "false-exclusion", "vector-missing")
    covers = (records.SumRequest, records.Masked, records.Confirm)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        for attempt in attempts_of(round):
            yield from _AttemptFiles(attempt, context).check()

    on_unclosed = on_round


class _AttemptFiles:
    """Reads one attempt's files, each once and one at a time."""

    def __init__(self, attempt: Attempt, context: AuditContext) -> None:
        self._attempt, self._context, self._layout = attempt, context, Layout(context.task)
        self._server = context.task.node_id
        request = attempt.summed and attempt.summed.request.record
        self._sum = request if isinstance(request, records.SumRequest) else None
        self._challenge = challenge_of(self._sum) if self._sum else b""
        self._confirmations = attempt.confirmations
        #: The signed sum, less the vectors that have been read so far. None if its file is missing or wrong.
        self._rest: NDArray[np.uint64] | None = None
        self._not_subtracted = set(self._sum.clients if self._sum else ())

    def check(self) -> Iterator[Finding]:
        attempt, lacking = self._attempt, set()
        yield from self._check_sum_file()
        for client, masked in attempt.vectors.items():
            try:
                vector = self._load_vector(masked)
            except UnusableModel as fault:
                yield from self._check_unusable(client, fault)
                continue
            if vector is None:
                lacking.add(client)
            else:
                yield from self._check_usable(client, vector)
        if self._rest is not None and not self._not_subtracted and (wrong := np.count_nonzero(self._rest)):
            yield self._wrong_sum(f"{wrong} of its {len(self._rest)} values are not the sum of the masked vectors")
        if needed := lacking & attempt.disputed:
            yield location_of(attempt.roster.request).unchecked(
                "vector-missing",
                None,
                f"An attempt is in dispute, and only the masked vector of {some_names(needed)} could show who is at "
                "fault. There is no intact copy in nodes/.",
            )

    def _check_sum_file(self) -> Iterator[Finding]:
        if not (self._sum and (file := self._context.file(self._sum.sha256, self._server))):
            return
        try:
            total = load_weights(file, self._layout.sum_tensors)["sum"].view(np.uint64)
        except UnusableModel as fault:
            yield self._wrong_sum(str(fault))
            return
        if not is_in_range(total, len(self._sum.clients)):
            yield self._wrong_sum("a value is larger than so many vectors can add up to")
        elif tag_of(total, self._challenge) != self._sum.tag:
            yield self._wrong_sum("its tag is not the one that was signed")
        else:
            self._rest = total

    def _load_vector(self, masked: records.Masked) -> Words | None:
        """Return None for a vector that is missing, or that its record shows to be too large."""
        if masked.size > self._layout.largest_vector or not (file := self._context.file(masked.sha256, masked.node_id)):
            return None
        return load_weights(file, self._layout.masked_tensors)["masked"].view(np.uint32)

    def _check_unusable(self, client: str, fault: UnusableModel) -> Iterator[Finding]:
        signed = self._attempt.roster.replies[client]
        yield location_of(signed).proof("wrong-vector", client, f"{client} signed a vector that is unusable: {fault}.")
        if (said := self._exclusion(0, client)) in get_args(records.FileFault) and said != fault.reason:
            yield self._false_exclusion(0, client, f"its vector is {fault.reason} instead")
        if self._sum and client in self._sum.clients:
            message = f"{self._server} says that it summed the vector of {client}, which is unusable: {fault}."
            yield location_of(self._attempt.verdicts[0]).proof("wrong-inclusion", self._server, message)

    def _check_usable(self, client: str, vector: Words) -> Iterator[Finding]:
        summed = self._attempt.summed
        if self._exclusion(0, client) in get_args(records.FileFault):
            yield self._false_exclusion(0, client, "its vector is sound")
        if self._rest is not None and client in self._not_subtracted:
            self._rest -= vector
            self._not_subtracted.remove(client)
        if not (summed and (confirm := self._confirmations.get(client))):
            return
        if tag_of(vector, self._challenge) != confirm.tag:
            message = f"{client} confirmed a sum with a tag that is not that of the vector which it had signed."
            yield location_of(summed.replies[client]).proof("wrong-tag", client, message)
        elif self._exclusion(1, client) == "bad-confirmation" and not fault_in_reply(confirm, [summed], self._layout):
            yield self._false_exclusion(1, client, "its confirmation is complete, and has the tag of its vector")

    def _exclusion(self, verdict: int, client: str) -> str | None:
        """Return why the server excluded a client after the vectors (0), or after the confirmations (1)."""
        verdicts = self._attempt.verdicts
        return verdicts[verdict].record.excluded.get(client) if verdict < len(verdicts) else None

    def _false_exclusion(self, verdict: int, client: str, evidence: str) -> Finding:
        message = f"{self._server} excluded {client} as {self._exclusion(verdict, client)}, but {evidence}."
        return location_of(self._attempt.verdicts[verdict]).proof("false-exclusion", self._server, message)

    def _wrong_sum(self, evidence: str) -> Finding:
        assert self._sum
        claim = f"{self._sum.sha256[:12]} as the sum of {len(self._sum.clients)} vectors"
        at = location_of(self._attempt.verdicts[0])
        return at.proof("wrong-sum", self._server, f"{self._server} signed {claim}, but {evidence}.")
