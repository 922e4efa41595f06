"""Reads a group's steps. The clients, the server and the audit all judge them by these functions."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TypeVar

from fedwitness.chaincode import records

from ...history import PhaseStep, Signed
from .encoding import Layout
from .escrow import guardians_of, recover
from .primitives import sha256
from .tags import add_tags

Kind = TypeVar("Kind", bound=records.Reply)


def group_of(client: str, places: Mapping[str, int], terms: records.SecureAggregation) -> int:
    """Return a client's group. It never changes, since sums over changing sets can be subtracted from each other."""
    return places[client] % terms.groups


def group_name(group: int) -> str:
    return f"group-{group}"


def keys_digest(clients: Iterable[str], keys: Mapping[str, Signed[records.MaskKey]]) -> str:
    return _inputs_digest(tuple((client, keys[client].tx_id if client in keys else "") for client in clients))


@lru_cache(16)  # Each client asks in each step, and canonical JSON is slow.
def _inputs_digest(tx_ids: tuple[tuple[str, str], ...]) -> str:
    return records.inputs_digest(dict(tx_ids))


def replies_of(step: PhaseStep, kind: type[Kind]) -> dict[str, Kind]:
    """Return a step's replies of one kind, from the clients that it asked, in node order."""
    found = (step.replies[client].record for client in step.request.record.clients if client in step.replies)
    return {reply.node_id: reply for reply in found if isinstance(reply, kind)}


def last_step(steps: Sequence[PhaseStep], kind: type[records.Request]) -> PhaseStep | None:
    return next((step for step in reversed(steps) if isinstance(step.request.record, kind)), None)


def as_read(steps: Sequence[PhaseStep]) -> list[PhaseStep]:
    """Return the steps without the replies that the server says it did not read. It answers only for the others."""
    read = []
    for step, following in pairwise(steps):
        heard = set(step.request.record.clients).difference(following.request.record.silent)
        read.append(PhaseStep(step.request, {c: reply for c, reply in step.replies.items() if c in heard}))
    return [*read, *steps[-1:]]


def are_as_signed(steps: Sequence[PhaseStep], keys: Mapping[str, Signed[records.MaskKey]]) -> bool:
    """Whether these are the keys and the replies that the requests name. A gateway could show others."""
    named: list[tuple[str | None, str]] = [(None, keys_digest(steps[0].request.record.clients, keys))]
    named += [
        (step.request.tx_id, records.inputs_digest({client: reply.tx_id for client, reply in step.replies.items()}))
        for step in as_read(steps)[:-1]
    ]
    return named == [(step.request.record.previous_tx_id, step.request.record.inputs_sha256) for step in steps]


def is_confirmed(step: PhaseStep) -> bool:
    """Whether every client of a sum has confirmed it, with tags that add up to the sum's."""
    request, confirms = step.request.record, replies_of(step, records.Confirm)
    return (
        isinstance(request, records.SumRequest)
        and list(confirms) == request.clients
        and add_tags(confirm.tag for confirm in confirms.values()) == request.tag
    )


def fault_in_reply(reply: records.Reply | None, steps: Sequence[PhaseStep], layout: Layout) -> records.Exclusion | None:
    """Return why a reply to the last step, a roster or a sum, excludes its client, as far as the records show."""
    if reply is None:
        return "dropped-out"
    if isinstance(reply, records.Masked):
        return "too-large" if reply.size > layout.largest_vector else None
    if not isinstance(reply, records.Confirm):
        return "withdrew"
    summed = steps[-1].request.record
    guardians = guardians_of(reply.node_id, summed.clients, layout.terms.min_clients)
    is_whole = reply.sealed.keys() == summed.excluded.keys() and reply.escrow.keys() == set(guardians)
    return None if is_whole else "bad-confirmation"


def known_seeds(steps: Sequence[PhaseStep], threshold: int) -> tuple[dict[str, str], list[str]]:
    """Return the seeds of the last sum that are opened or can be recovered, and the dealers of false shares."""
    summed, unmask = last_step(steps, records.SumRequest), last_step(steps, records.UnmaskRequest)
    if not (summed and unmask):
        return {}, []
    opened, recovery = replies_of(unmask, records.Open), last_step(steps, records.RecoverRequest)
    shares = replies_of(recovery, records.Shares).values() if recovery else ()
    seeds, false_dealers = {}, []
    for client, confirm in replies_of(summed, records.Confirm).items():
        seed = bytes.fromhex(opened[client].seed) if client in opened else None
        if seed is None or sha256(seed) != confirm.seed_sha256:
            given = {reply.node_id: reply.shares[client] for reply in shares if client in reply.shares}
            seed = recover(confirm, summed.request.record.clients, threshold, given)
        if seed is not None and sha256(seed) == confirm.seed_sha256:
            seeds[client] = seed.hex()
        elif seed is not None:
            false_dealers.append(client)
    return seeds, false_dealers


def must_give_up(steps: Sequence[PhaseStep], staying: Sequence[str], terms: records.SecureAggregation) -> bool:
    """Whether no sum can be opened any more, if `staying` are the clients that the last step's replies leave."""
    request, floor = steps[-1].request.record if steps else None, terms.min_clients
    if len(staying) < floor:
        return True
    if isinstance(request, records.SumRequest):
        return len(staying) < len(request.clients) and request.step >= 2 * terms.max_attempts
    if not isinstance(request, records.UnmaskRequest | records.RecoverRequest):
        return False
    missing, present = set(staying).difference(known_seeds(steps, floor)[0]), replies_of(steps[-1], records.Open).keys()
    # Nobody opens in reply to a request to recover, so there is no second one.
    return any(len(present & guardians_of(client, staying, floor)) < floor for client in missing)


def result_of(steps: Sequence[PhaseStep]) -> records.Result | None:
    """Return the record that ended the group's steps, if they have ended."""
    last = steps[-1].request.record if steps else None
    return last if isinstance(last, records.Result) else None


def exclusions(steps: Sequence[PhaseStep], terms: records.SecureAggregation) -> dict[str, records.Exclusion]:
    """Return the reason for each client of an ended group's first step whose update is in no open sum."""
    excluded = {client: why for step in steps for client, why in step.request.record.excluded.items()}
    if (result := result_of(steps)) and not result.seeds:
        why: records.Exclusion = "too-few-to-sum" if len(result.clients) < terms.min_clients else "not-unmasked"
        excluded |= dict.fromkeys(result.clients, why)
    return excluded
