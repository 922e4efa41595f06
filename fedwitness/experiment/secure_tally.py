"""Collects what secure aggregation did in a run, for summary.json and its warnings."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from fedwitness.chaincode.records import RULE_REASONS
from fedwitness.fl_nodes import events
from fedwitness.fl_nodes.algorithms.secure.sums import TOO_LONG

from ..runs.results import first_few

_RAISE_CLIP = "Raise secure_aggregation.clip, or lower clients.learning_rate."
SecureEvent = events.SumOpened | events.UpdateClipped | events.ClientDeclined | events.RefusalNoticed


@dataclass
class _RoundTally:
    rounding_errors: dict[str, float] = field(default_factory=dict)
    clipped: dict[str, int] = field(default_factory=dict)
    #: What each client that declined as `out-of-range` said. A deployed server does not hear that.
    out_of_range: dict[str, str] = field(default_factory=dict)
    too_coarse: set[str] = field(default_factory=set)


class SecureTally:
    """Counts by round and node, so that a round which runs again counts once.

    Without `sees_clients`, as on a deployed server, the number of clipped values is unknown.
    """

    def __init__(self, *, sees_clients: bool) -> None:
        #: The task's terms, or None if it does not use secure aggregation.
        self.terms: dict[str, Any] | None = None
        self._sees_clients = sees_clients
        self._rounds: dict[int, _RoundTally] = defaultdict(_RoundTally)
        self._exclusions: dict[int, Counter[str]] = {}
        #: The rounds that were skipped because no sum was opened.
        self.without_sum: list[int] = []

    def add(self, event: SecureEvent) -> None:
        match event:
            case events.SumOpened():
                self._rounds[event.round_id].rounding_errors[event.group] = event.rounding_error
            case events.UpdateClipped():
                self._rounds[event.round_id].clipped[event.node_id] = event.values
            case events.ClientDeclined(reason="out-of-range") if self.terms:
                self._rounds[event.round_id].out_of_range[event.node_id] = event.detail
            case events.RefusalNoticed(reason="out-of-range") if self.terms:
                self._rounds[event.round_id].out_of_range.setdefault(event.node_id, "")
            case events.RefusalNoticed(reason="too-coarse"):
                self._rounds[event.round_id].too_coarse.add(event.node_id)

    def close_round(self, event: events.RoundScored) -> None:
        if self.terms and event.round:
            self._exclusions[event.round] = Counter(event.excluded.values())
            if event.skipped and not self._rounds[event.round].rounding_errors:
                self.without_sum.append(event.round)

    def max_norm_applied(self, event: events.RoundScored) -> events.RuleApplied | None:
        """Return what `max_norm` decided in a round, as any filter's event would say it."""
        if not (self.terms and self.terms["max_norm"] and event.round):
            return None
        ruled_out = [client for client, why in event.excluded.items() if why.startswith(RULE_REASONS)]
        rejected = [client for client in ruled_out if event.excluded[client] == f"filtered:{TOO_LONG}"]
        seen = [*event.included, *ruled_out]
        return events.RuleApplied(round_id=event.round, label=TOO_LONG, seen=seen, rejected=rejected, filters=True)

    def summary(self) -> dict[str, Any] | None:
        """Return `secure_aggregation` of summary.json."""
        if not self.terms:
            return None
        rounds = [self._rounds[number] for number in self._exclusions]
        errors = [error for one in rounds for error in one.rounding_errors.values()]
        return self.terms | {
            "sums_opened": len(errors),
            "rounds_without_sum": sorted(self.without_sum),
            "rounding_error": max(errors, default=None),
            "clipped_values": sum(sum(one.clipped.values()) for one in rounds) if self._sees_clients else None,
        }

    def warnings(self) -> list[str]:
        """Return a warning, with its fix, for each way in which the run differs from a plain one."""
        if not self.terms:
            return []
        rounds, clip = {number: self._rounds[number] for number in sorted(self._exclusions)}, self.terms["clip"]

        def cases(name: str) -> str:
            return first_few([f"{node} in round {n}" for n, one in rounds.items() for node in sorted(vars(one)[name])])

        warnings = []
        if clipped := sum(sum(one.clipped.values()) for one in rounds.values()):
            warnings.append(
                f"Secure aggregation clipped {clipped:,} of the updates' values to ±{clip:g}: {cases('clipped')}. "
                + _RAISE_CLIP
            )
        if said := [one.out_of_range[node] for one in rounds.values() for node in sorted(one.out_of_range)]:
            fix = f"In the first case, {said[0]}." if said[0] else _RAISE_CLIP
            warnings.append(
                f"Clients declined as out-of-range, since a sum could not hold their updates: {cases('out_of_range')}. "
                + fix
            )
        if coarse := cases("too_coarse"):
            warnings.append(
                f"Clients withdrew as too-coarse, since rounding would leave little of their updates: {coarse}. "
                f"Lower secure_aggregation.clip from {clip:g}, or set server.weighting to equal."
            )
        if self.without_sum:
            skipped = first_few([f"{n} ({_counts(self._exclusions[n])})" for n in sorted(self.without_sum)])
            warnings.append(
                f"Rounds that left the model unchanged, since no sum could be opened: {skipped}. "
                f"A sum needs {self.terms['min_clients']} clients that stay to its end."
            )
        for reason, fix in _fixes(self.terms).items():
            if lost := [f"{counts[reason]} in round {n}" for n in rounds if (counts := self._exclusions[n])[reason]]:
                warnings.append(f"Updates that were trained but lost as {reason}: {first_few(lost)}. {fix}")
        return warnings


def _fixes(terms: dict[str, Any]) -> dict[str, str]:
    """Return what helps against each reason for which a group's sum stays closed."""
    lowered = [f"secure_aggregation.{key}" for key, least in (("groups", 1), ("min_clients", 2)) if terms[key] > least]
    return {
        "too-few-to-sum": f"Have more clients take part in a round{''.join(f', or lower {key}' for key in lowered)}.",
        "not-unmasked": "If clients dropped out, raise server.round_timeout or secure_aggregation.max_attempts. "
        "The audit shows whether a node cheated.",
    }


def _counts(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in reasons.items())
