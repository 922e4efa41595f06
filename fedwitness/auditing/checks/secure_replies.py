"""Checks what each client signed in the steps of a secure round, as far as the records alone show."""

from collections.abc import Iterator, Sequence

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.encoding import Layout
from fedwitness.fl_nodes.algorithms.secure.primitives import sha256
from fedwitness.fl_nodes.algorithms.secure.steps import (
    as_read,
    fault_in_reply,
    group_of,
    is_confirmed,
    known_seeds,
    last_step,
    replies_of,
)
from fedwitness.fl_nodes.history import PhaseStep, Round

from ..attempts import LOST_ITS_PLACE
from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, location_of, some_names


class SecureRepliesCheck(Check):
    """A proof rests on the client's own records and the requests that they name. Nobody else can bring one about."""

    codes = (
        "wrong-vector",
        "wrong-confirmation",
        "wrong-seed",
        "bad-escrow",
        "bad-share",
        "unjustified-withdrawal",
        "not-a-peer",
    )
    covers = (records.Masked, records.Confirm, records.Open, records.Shares, records.Withdraw)

    def __init__(self) -> None:
        self._wary: set[str] = set()

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        for steps in round.steps.values():
            layout, read = Layout(context.task), as_read(steps)
            for n, step in enumerate(steps):
                yield from _check_form(step, layout)
                for client, withdrawal in replies_of(step, records.Withdraw).items():
                    if withdrawal.reason == "not-a-peer" and isinstance(step.request.record, records.RosterRequest):
                        self._wary.add(client)
                    elif withdrawal.reason not in LOST_ITS_PLACE and not _has_cause(
                        withdrawal, read[: n + 1], round, layout
                    ):
                        yield location_of(step.replies[client]).suspicion(
                            "unjustified-withdrawal",
                            client,
                            f"{client} refused step {n + 1} ({withdrawal.reason}), and the ledger shows no such cause. "
                            "Its gateway may have shown it other records.",
                        )
            if summed := last_step(steps, records.SumRequest):
                yield from _check_seeds(steps, summed, layout)
                yield from _check_shares(steps, summed)

    on_unclosed = on_round

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        if self._wary:
            names = some_names(records.in_node_order(self._wary))
            yield Location().note(
                "not-a-peer", None, f"{names} refused to share a sum with a member not listed as a peer."
            )


def _check_form(step: PhaseStep, layout: Layout) -> Iterator[Finding]:
    for client, reply in replies_of(step, records.Reply).items():
        at, fault = location_of(step.replies[client]), fault_in_reply(reply, [step], layout)
        if fault == "too-large":
            message = f"{client} signed a vector of more than the {layout.largest_vector} bytes that the model needs."
            yield at.proof("wrong-vector", client, message)
        elif fault == "bad-confirmation":
            message = f"{client} confirmed a sum with sealed seeds or shares for other clients than the sum calls for."
            yield at.proof("wrong-confirmation", client, message)


def _has_cause(withdrawal: records.Withdraw, steps: Sequence[PhaseStep], round: Round, layout: Layout) -> bool:
    """Whether the records bear out a refusal of the last of these steps."""
    request, terms = steps[-1].request.record, layout.terms
    if withdrawal.reason == "too-few":
        return len(request.clients) < terms.min_clients
    if withdrawal.reason == "unconfirmed":
        summed = last_step(steps[:-1], records.SumRequest)
        is_opening = isinstance(request, records.UnmaskRequest | records.RecoverRequest)
        return is_opening and summed is not None and not is_confirmed(summed)
    if withdrawal.reason == "too-coarse":  # Whether it had to depends on its update, which nobody else sees.
        own, roster = round.keys[withdrawal.node_id].record, [round.keys[c].record for c in request.clients]
        return isinstance(request, records.RosterRequest) and layout.has_coarse_steps(own, roster)
    return any(group_of(client, round.places, terms) != request.group for client in request.clients)


def _check_seeds(steps: Sequence[PhaseStep], summed: PhaseStep, layout: Layout) -> Iterator[Finding]:
    confirmations, unmask = replies_of(summed, records.Confirm), last_step(steps, records.UnmaskRequest)
    for client, opened in replies_of(unmask, records.Open).items() if unmask else ():
        if (
            unmask
            and client in confirmations
            and sha256(bytes.fromhex(opened.seed)) != confirmations[client].seed_sha256
        ):
            message = f"{client} opened another seed than it had promised in block {summed.replies[client].block}."
            yield location_of(unmask.replies[client]).proof("wrong-seed", client, message)
    for dealer in known_seeds(steps, layout.terms.min_clients)[1]:
        message = f"The shares that {dealer} dealt have the digests that it signed, and give another seed than its own."
        yield location_of(summed.replies[dealer]).proof("bad-escrow", dealer, message)


def _check_shares(steps: Sequence[PhaseStep], summed: PhaseStep) -> Iterator[Finding]:
    """Suspect the dealer if no guardian could open its share, and else the guardians that did not."""
    recovery = last_step(steps, records.RecoverRequest)
    if not (recovery and isinstance(request := recovery.request.record, records.RecoverRequest)):
        return
    given, confirmations = replies_of(recovery, records.Shares), replies_of(summed, records.Confirm)
    for dealer in filter(confirmations.__contains__, dict.fromkeys(request.missing)):
        escrow = confirmations[dealer].escrow
        asked = [guardian for guardian in given if guardian in escrow]
        failed = [g for g in asked if sha256(bytes.fromhex(given[g].shares.get(dealer, ""))) != escrow[g].sha256]
        message = (
            f"{some_names(failed)} gave no share of the seed of {dealer} that has the promised digest. "
            "Only the two could tell whether it was dealt wrongly or held back."
        )
        if failed and failed == asked and not any(dealer in given[guardian].shares for guardian in failed):
            yield location_of(summed.replies[dealer]).suspicion("bad-share", dealer, message)
        else:
            yield from (location_of(recovery.replies[g]).suspicion("bad-share", g, message) for g in failed)
