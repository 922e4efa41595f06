"""Checks each of the server's requests in a secure round against the replies that it says it read."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import get_args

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
    must_give_up,
    replies_of,
)
from fedwitness.fl_nodes.history import PhaseStep, Round, Signed
from fedwitness.fl_nodes.round_rules import fault_in_metadata

from ..context import AuditContext
from ..findings import Finding
from .base import Check, location_of, some_names

# For each kind of reply, the exclusions that no record can refute. The files may.
_BEYOND_THE_RECORDS = {
    records.Masked: (*get_args(records.TransferFault), *get_args(records.FileFault)),
    records.Confirm: ("bad-confirmation",),
}


class SecureStepsCheck(Check):
    """Needs no file. A reply that the server did not read is never held against it."""

    codes = (
        "wrong-quorum",
        "wrong-roster",
        "wrong-inclusion",
        "false-exclusion",
        "unconfirmed-sum",
        "abandoned-sum",
        "wrong-recovery",
        "wrong-aggregate",
        "absent-with-record",
    )
    covers = (
        records.RosterRequest,
        records.SumRequest,
        records.UnmaskRequest,
        records.RecoverRequest,
        records.Result,
    )

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        for steps in round.steps.values():
            layout, read = Layout(context.task), as_read(steps)
            yield from _check_first(steps[0].request, round, layout)
            yield from _check_floor(steps, layout)
            for n, step in enumerate(steps):
                if n and isinstance(steps[n - 1].request.record, records.RosterRequest | records.SumRequest):
                    yield from _check_exclusions(step.request, read[:n], layout)
                yield from _check_decision(step.request, read[:n], layout)
            yield from _unread_replies(steps, context)

    on_unclosed = on_round


def _check_first(signed: Signed[records.Request], round: Round, layout: Layout) -> Iterator[Finding]:
    request, at, server = signed.record, location_of(signed), signed.record.node_id
    if strangers := [c for c in request.clients if group_of(c, round.places, layout.terms) != request.group]:
        message = f"{server} put {some_names(strangers)} into group {request.group}, against the order of admission."
        yield at.proof("wrong-roster", server, message)
    if unfit := [c for c in request.clients if fault_in_metadata(round.keys[c].record, layout.task)]:
        message = f"{server} took in {some_names(unfit)}, with fewer than the task's {layout.task.min_samples} samples."
        yield at.proof("wrong-inclusion", server, message)


def _check_floor(steps: Sequence[PhaseStep], layout: Layout) -> Iterator[Finding]:
    """Only the first request counts, since a group never grows again."""
    floor = layout.terms.min_clients
    for signed in (step.request for step in steps):
        if len((request := signed.record).clients) < floor and not isinstance(request, records.Result):
            asked = f"{request.node_id} signed a {request.phase} of {len(request.clients)} of the clients"
            message = f"{asked} ({some_names(request.clients)}), where the task allows no fewer than {floor}."
            yield location_of(signed).proof("wrong-quorum", request.node_id, message)
            return


def _check_exclusions(
    signed: Signed[records.Request], before: Sequence[PhaseStep], layout: Layout
) -> Iterator[Finding]:
    """Check whom the server kept and left out, after a roster or a sum."""
    request, at, server, last = signed.record, location_of(signed), signed.record.node_id, before[-1]
    for client in last.request.record.clients:
        reply = last.replies.get(client)
        said, due = request.excluded.get(client), fault_in_reply(reply.record if reply else None, before, layout)
        if said == due or (reply and not due and said in _BEYOND_THE_RECORDS[type(reply.record)]):
            continue
        shown = f"the reply that it read, in block {reply.block}," if reply else "having read no reply"
        if said:
            message = f"{server} excluded {client} as {said}, but {shown} {f'makes it {due}' if due else 'is sound'}."
            yield at.proof("false-exclusion", server, message)
        else:
            yield at.proof("wrong-inclusion", server, f"{server} kept {client}, but {shown} makes it {due}.")


def _check_decision(signed: Signed[records.Request], before: Sequence[PhaseStep], layout: Layout) -> Iterator[Finding]:
    """Check that the server unmasked, tried again or gave up only when it had to."""
    request, at, server, terms = signed.record, location_of(signed), signed.record.node_id, layout.terms
    if isinstance(request, records.UnmaskRequest) and not is_confirmed(before[-1]):
        lacking = [client for client in request.clients if client not in replies_of(before[-1], records.Confirm)]
        fault = f"without the confirmation of {some_names(lacking)}" if lacking else "whose tags do not add up"
        yield at.proof("unconfirmed-sum", server, f"{server} asked to unmask a sum {fault}.")
    elif isinstance(request, records.RosterRequest) and before and not request.excluded:
        yield at.proof("abandoned-sum", server, f"{server} dropped a sum and began again, yet excluded nobody.")
    elif isinstance(request, records.RecoverRequest):
        if outsiders := set(request.missing).difference(request.clients):
            message = f"{server} asked for shares of the seed of {some_names(outsiders)}, who is not in the sum."
            yield at.proof("wrong-recovery", server, message)
        if unasked := set(request.clients).difference(known_seeds(before, terms.min_clients)[0], request.missing):
            message = f"{server} lacked the seed of {some_names(unasked)}, and did not ask for its shares."
            yield at.proof("abandoned-sum", server, message)
    elif isinstance(request, records.Result) and request.seeds:
        summed = last_step(before, records.SumRequest)
        promised = replies_of(summed, records.Confirm) if summed else {}
        if false := [c for c, one in promised.items() if sha256(bytes.fromhex(request.seeds[c])) != one.seed_sha256]:
            message = f"{server} signed a seed for {some_names(false)} that does not have the digest that was promised."
            yield at.proof("wrong-aggregate", server, message)
    elif isinstance(request, records.Result) and not must_give_up(before, request.clients, terms):
        way = (
            "the seeds, or enough guardians" if last_step(before, records.UnmaskRequest) else "an attempt to go on with"
        )
        message = f"{server} gave up group {request.group}, though it had {len(request.clients)} clients and {way}."
        yield at.proof("abandoned-sum", server, message)


def _unread_replies(steps: Sequence[PhaseStep], context: AuditContext) -> Iterator[Finding]:
    """Suspect each reply that the server did not read, if that cost the client its place or the group its sum."""
    is_opened = bool(getattr(steps[-1].request.record, "seeds", None))
    for step, following in pairwise(steps):
        request = following.request.record
        for client in records.in_node_order(step.replies.keys() & request.silent):
            if context.had_withdrawn(client, following.request.block):
                continue
            if client in request.excluded or (isinstance(steps[-1].request.record, records.Result) and not is_opened):
                yield location_of(following.request).suspicion(
                    "absent-with-record",
                    client,
                    f"{request.node_id} says that {client} did not reply in step {request.step - 1}, but its reply is "
                    f"in block {step.replies[client].block}. It came at the last moment, was withheld, or was ignored.",
                )
