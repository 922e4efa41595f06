"""Works out figures that span rounds: each filter's detection rates, and the privacy spent."""

from collections import Counter, defaultdict

from fedwitness.attacks.base import CLIENT_HOOKS, Attack, overridden
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.events import RuleApplied

from ..plugins.experiments import ATTACK
from ..plugins.rules import DEFENSE
from ..runs.privacy_spent import PrivacySpent, RecordReader
from ..scenarios.schema import Scenario

_RATES = {"true_positive_rate": True, "false_positive_rate": False}


class DetectionRates:
    """Counts each filter's true and false positives.

    An update is a positive if its client is under an attack on clients in that round.
    Without `knows_attackers`, as on a deployed server, every rate is None.
    """

    def __init__(self, scenario: Scenario, *, knows_attackers: bool) -> None:
        self._knows_attackers = knows_attackers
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

    def add(self, event: RuleApplied) -> None:
        """Count a rule's decisions in a round. A round that runs again counts once."""
        label, round_id, rejected = event.label, event.round_id, set(event.rejected)
        if event.filters or rejected:
            self._filters[label] = None
        if not self._knows_attackers:
            return
        attackers = {client for clients, rounds in self._attacks if round_id in rounds for client in clients}
        self._counts[label][round_id] = Counter((client in attackers, client in rejected) for client in event.seen)

    def forget_from(self, round_id: int) -> None:
        """Drop the counts of a round that runs again."""
        for by_round in self._counts.values():
            by_round.pop(round_id, None)

    def rates(self, round_id: int | None = None) -> dict[str, float | None]:
        """Return each filter's rates in one round, or over all. A rate is None if there was no such update."""
        rates = {}
        for label in self._filters:
            by_round = self._counts[label]
            counts = sum(by_round.values(), Counter()) if round_id is None else by_round.get(round_id, Counter())
            for name, is_positive in _RATES.items():
                total = counts[is_positive, True] + counts[is_positive, False]
                rates[f"{label}_{name}"] = counts[is_positive, True] / total if total else None
        return rates


def privacy_spent(scenario: Scenario, read_records: RecordReader) -> PrivacySpent:
    """Return the tally of ε for a scenario's defences."""
    defenses = {entry.name: DEFENSE.build(entry, Defense) for entry in scenario.defenses}
    return PrivacySpent(defenses, scenario.rounds, read_records)
