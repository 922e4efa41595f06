"""Describes the rounds of secure aggregation from their records, for the report, the debugger and the ledger's list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from itertools import pairwise
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster
from fedwitness.fl_nodes.algorithms.secure.steps import exclusions, group_name, group_of, replies_of, result_of
from fedwitness.fl_nodes.algorithms.secure.sums import open_sums
from fedwitness.fl_nodes.history import PhaseStep, Round

from .results import first_few
from .timeline import Timeline

_SHOWN_NAMES = 8


@dataclass(frozen=True)
class GroupRound:
    """What one group did in one round.

    `clients` offered their updates, and those of `summed` are in the open sum. `phases` has each request, with how many
    of those asked complied. `outcome` also says if a rule then left the sum out.
    """

    round: int
    group: str
    clients: list[str]
    summed: list[str]
    attempts: int
    phases: list[str]
    outcome: str


def group_rounds(task: records.Task, one: Round) -> list[GroupRound]:
    """Return the groups of a round that have begun. A round without secure aggregation has none."""
    found = []
    for group, steps in sorted(one.steps.items()):
        result = result_of(steps)
        found.append(
            GroupRound(
                round=one.number,
                group=group_name(group),
                clients=steps[0].request.record.clients,
                summed=result.clients if result and result.seeds else [],
                attempts=sum(isinstance(step.request.record, records.RosterRequest) for step in steps),
                phases=[_phase(step) for step in steps if step.request.record is not result],
                outcome=_outcome(task, one, steps),
            )
        )
    return found


def group_members(timeline: Timeline) -> dict[str, list[str]]:
    """Return each group's clients by its name. A task without secure aggregation has no groups."""
    if not (terms := timeline.task.secure):
        return {}
    places = timeline.rounds[-1].places if timeline.rounds else Roster(timeline.task).places
    members = {group_name(group): list[str]() for group in range(terms.groups)}
    for client in filter(places.__contains__, timeline.clients):
        members[group_name(group_of(client, places, terms))].append(client)
    return members


def rounding_error(task: records.Task, one: Round) -> float:
    """Return the most by which rounding can have moved one value of an open sum's mean, or 0 if there is none."""
    opened = open_sums(task, one, lambda *_: {}) if one.steps else []  # No file is read for this.
    return max((group.rounding_error for group in opened), default=0)


def exclusion_reasons(one: Round) -> dict[str, str]:
    """Return why each client was excluded, with its own reason if it gave one, or the request that it missed."""
    reasons: dict[str, str] = dict(one.excluded)
    for client, decline in one.declines.items():
        if reasons.get(client) == "declined":
            reasons[client] = f"declined: {decline.record.reason}"
    for steps in one.steps.values():
        for asked, following in pairwise(steps):
            withdrawn = replies_of(asked, records.Withdraw)
            for client in following.request.record.excluded:
                if reasons.get(client) == "withdrew" and client in withdrawn:
                    reasons[client] = f"withdrew: {withdrawn[client].reason}"
                elif reasons.get(client) == "dropped-out":
                    reasons[client] = f"dropped-out: no reply to {asked.request.record.phase}"
    return reasons


def describe_terms(terms: Mapping[str, Any]) -> str:
    """Return a task's terms of secure aggregation as a phrase."""
    groups = f"{terms['groups']} groups, " if terms["groups"] > 1 else ""
    max_norm = f", max_norm {terms['max_norm']:g}" if terms["max_norm"] else ""
    return f"{groups}sums of at least {terms['min_clients']} clients, clip {terms['clip']:g}{max_norm}"


def describe_rounding(error: float) -> str:
    """Return a bound on the rounding error as a phrase. It is rounded up, so that it stays a bound."""
    return f"at most {float(Context(2, ROUND_CEILING).create_decimal(error)):.2g} in each value of a mean update"


def describe_phase(fields: Mapping[str, Any]) -> str:
    """Return a request's or a reply's place and what it says, without its tags and seeds."""
    place = f"{group_name(fields['group'])}, step {fields['step']}"
    match fields:
        case {"reason": reason}:
            return f"{place}: {reason}"
        case {"shares": dealers} | {"missing": dealers}:
            return f"{place}: for the seeds of {_names(records.in_node_order(dealers))}"
        case {"clients": clients, "excluded": excluded}:
            lead = ("opened for " if fields["seeds"] else "not opened for ") if "seeds" in fields else ""
            left = [f"{client} ({excluded[client]})" for client in records.in_node_order(excluded)]
            return f"{place}: {lead}{_names(clients)}" + (f"; without {_names(left)}" if left else "")
    return place


def _phase(step: PhaseStep) -> str:
    request = step.request.record
    complied = len(replies_of(step, records.Reply)) - len(replies_of(step, records.Withdraw))
    return f"{request.phase} {complied}/{len(request.clients)}"


def _outcome(task: records.Task, one: Round, steps: Sequence[PhaseStep]) -> str:
    if not (task.secure and (result := result_of(steps))):
        return "under way"
    if not result.clients:
        return "not opened: no client left" if len(steps) > 1 else "not opened: no client took part"
    if not result.seeds:
        return f"not opened: {exclusions(steps, task.secure)[result.clients[0]]}"
    why = one.closing_record and one.closing_record.record.excluded.get(result.clients[0])
    return f"sum of {len(result.clients)}" + (f", left out: {why}" if why else "")


def _names(names: Sequence[str]) -> str:
    return first_few(names, _SHOWN_NAMES) or "nobody"
