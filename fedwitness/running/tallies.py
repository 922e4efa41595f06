"""Figures that span rounds: how well each filter told attackers from the honest, and the privacy spent."""

from collections import Counter, defaultdict
from typing import Any

from fedwitness.attacks.base import CLIENT_HOOKS, Attack, overridden
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.defenses.privacy import ClientDp, ServerDp

from ..plugins.experiments import ATTACK
from ..plugins.rules import DEFENSE
from ..scenarios.schema import Scenario
from .events import Event

_RATES = {"true_positive_rate": True, "false_positive_rate": False}


class Detection:
    """An update is a positive if its client is under an attack on clients in that round."""

    def __init__(self, scenario: Scenario) -> None:
        self._attacks = [
            (
                set(scenario.named_clients(entry.clients)),
                range(entry.from_round, (entry.to_round or scenario.rounds) + 1),
            )
            for entry in scenario.attacks
            if overridden(ATTACK.build(entry, Attack), CLIENT_HOOKS)
        ]
        self._filters: dict[str, None] = {}
        # rule -> round -> (is positive, was rejected) -> updates
        self._counts: dict[str, dict[int, Counter[tuple[bool, bool]]]] = defaultdict(dict)

    def see(self, event: Event) -> None:
        """A round that is played again counts once."""
        label, round_id, rejected = event["label"], event["round_id"], set(event["rejected"])
        if event["filters"] or rejected:
            self._filters[label] = None
        attackers = {client for clients, rounds in self._attacks if round_id in rounds for client in clients}
        self._counts[label][round_id] = Counter((client in attackers, client in rejected) for client in event["seen"])

    def forget_from(self, round_id: int) -> None:
        for by_round in self._counts.values():
            by_round.pop(round_id, None)

    def rates(self, round_id: int = 0) -> dict[str, float | None]:
        """Of one round, or over all. None where there was no such update."""
        rates = {}
        for label in self._filters:
            by_round = self._counts[label]
            counts = by_round.get(round_id, Counter()) if round_id else sum(by_round.values(), Counter())
            for name, is_positive in _RATES.items():
                total = counts[is_positive, True] + counts[is_positive, False]
                rates[f"{label}_{name}"] = counts[is_positive, True] / total if total else None
        return rates


class PrivacySpent:
    def __init__(self, scenario: Scenario) -> None:
        built = ((entry.name, DEFENSE.build(entry, Defense)) for entry in scenario.defenses)
        self._mechanism = next(((name, d) for name, d in built if isinstance(d, ServerDp | ClientDp)), None)
        self._published: Counter[str] = Counter()
        self._included: Counter[str] = Counter()
        self._last_published: dict[str, int] = {}

    def see(self, event: Event) -> None:
        if event["kind"] == "round":
            self._included.update(event["included"])
        elif event["role"] == "local" and self._last_published.get(event["node_id"]) != event["round_id"]:
            self._last_published[event["node_id"]] = event["round_id"]  # A resumed run sends the same model again.
            self._published[event["node_id"]] += 1

    def summary(self) -> dict[str, Any] | None:
        if self._mechanism is None:
            return None
        name, mechanism = self._mechanism
        releases = max((self._included if isinstance(mechanism, ServerDp) else self._published).values(), default=0)
        return {
            "defense": name,
            "epsilon": mechanism.epsilon(releases),
            "delta": mechanism.delta,
            "releases": releases,
            "accountant": "dp-accounting, exact for a composed Gaussian mechanism, with no amplification by sampling",
            "covers": mechanism.covers,
        }
