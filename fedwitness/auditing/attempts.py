"""Splits a secure round into its attempts, and says which of them only the masked vectors can settle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.steps import is_confirmed, replies_of
from fedwitness.fl_nodes.history import PhaseStep, Round, Signed

# What a client says when it has lost its place in a round. No record can bear these out.
LOST_ITS_PLACE = ("restarted", "out-of-turn")


@dataclass(frozen=True)
class Attempt:
    """A roster with its masked vectors, and the sum with its confirmations, if it came to one."""

    roster: PhaseStep
    summed: PhaseStep | None
    #: The server's requests that answer the vectors and then the confirmations, as far as it has made them.
    verdicts: list[Signed[records.Request]]

    @property
    def vectors(self) -> dict[str, records.Masked]:
        return replies_of(self.roster, records.Masked)

    @property
    def confirmations(self) -> dict[str, records.Confirm]:
        return replies_of(self.summed, records.Confirm) if self.summed else {}

    @property
    def disputed(self) -> set[str]:
        """The clients whose vectors would show who is at fault.

        These are all of a sum whose tags do not add up, and each that was excluded for what its vector holds.
        """
        reasons = (*get_args(records.FileFault), "bad-confirmation")
        accused = {c for verdict in self.verdicts for c, why in verdict.record.excluded.items() if why in reasons}
        if self.summed and list(self.confirmations) == self.summed.request.record.clients:
            accused.update(() if is_confirmed(self.summed) else self.confirmations)
        return accused & self.vectors.keys()

    @property
    def is_settled(self) -> bool:
        """Whether the audit can do without the vectors. Only they would show a false sum that was never confirmed."""
        return not self.disputed and (self.summed is None or is_confirmed(self.summed))


def attempts_of(round: Round) -> Iterator[Attempt]:
    """Yield the attempts of each group in order."""
    for steps in round.steps.values():
        for n, step in enumerate(steps):
            if isinstance(step.request.record, records.RosterRequest):
                later = steps[n + 1 : n + 3]
                summed = later[0] if later and isinstance(later[0].request.record, records.SumRequest) else None
                yield Attempt(step, summed, [one.request for one in later])


def left_early(round: Round) -> set[str]:
    """Return the clients that did not reply to a request of a closed round, or said that they had lost their place."""
    gone = set()
    for step in (step for steps in round.steps.values() for step in steps):
        request = step.request.record
        if isinstance(request, records.RosterRequest | records.SumRequest | records.UnmaskRequest):
            gone |= set(request.clients) - step.replies.keys()
        elif isinstance(request, records.RecoverRequest):
            gone |= set(request.clients).difference(request.silent, step.replies)
        gone |= {c for c, reply in replies_of(step, records.Withdraw).items() if reply.reason in LOST_ITS_PLACE}
    return gone
