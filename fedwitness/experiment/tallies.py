"""Works out figures that span rounds: each filter's detection rates, and the privacy spent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import itemgetter
from typing import Any

from fedwitness.attacks.base import CLIENT_HOOKS, Attack, overridden
from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.accounting import epsilon_of
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.defenses.privacy import DpSgd, GaussianMechanism, ServerDp
from fedwitness.fl_nodes.events import RuleApplied

from ..plugins.experiments import ATTACK
from ..plugins.rules import DEFENSE
from ..scenarios.schema import Scenario
from .training import hyperparameters_of

ModelReader = Callable[[], Iterable[records.Record] | None]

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


class PrivacySpent:
    """Works out ε from the records on the ledger. `read_models` gives them, or None if they cannot be had."""

    def __init__(self, scenario: Scenario, read_models: ModelReader) -> None:
        built = ((entry.name, DEFENSE.build(entry, Defense)) for entry in scenario.defenses)
        self._mechanism = next(((name, d) for name, d in built if isinstance(d, GaussianMechanism)), None)
        self._read_models = read_models
        self._rounds = scenario.rounds
        self._settings = hyperparameters_of(scenario)

    def summary(self) -> dict[str, Any] | None:
        """Return `privacy` of summary.json, for the client that spent most, or None if no defence adds noise."""
        if self._mechanism is None:
            return None
        name, mechanism = self._mechanism
        summary: dict[str, Any] = {"defense": name, "epsilon": None, "delta": mechanism.delta, "releases": None}
        summary["target_epsilon"] = mechanism.epsilon
        if (models := self._read_models()) is not None:
            releases = _releases(models, by_server=isinstance(mechanism, ServerDp))
            spent = {client: self._spent(mechanism, releases[client]) for client in records.in_node_order(releases)}
            nothing = {"epsilon": 0.0, "releases": 0}
            summary |= max(spent.values(), key=itemgetter("epsilon", "releases"), default=nothing)
            if isinstance(mechanism, DpSgd):
                summary["clients"] = spent
        return summary | {"accountant": mechanism.accountant, "covers": mechanism.covers}

    def _spent(self, mechanism: GaussianMechanism, sample_counts: list[int]) -> dict[str, Any]:
        """Return one client's figures. Only an attacker claims different sample counts in different rounds."""
        rounds = Counter(mechanism.round_cost(self._rounds, self._settings, count) for count in sample_counts)
        parts = [replace(cost, count=cost.count * times) for cost, times in rounds.items()]
        spent = {
            "epsilon": epsilon_of(*parts, delta=mechanism.delta),
            "releases": len(sample_counts),
            "noise_multiplier": min(part.noise_multiplier for part in parts),
        }
        if isinstance(mechanism, DpSgd):
            spent |= {"sample_rate": max(p.sample_rate for p in parts), "steps": sum(p.count for p in parts)}
        return spent


def _releases(stored: Iterable[records.Record], *, by_server: bool) -> dict[str, list[int]]:
    """Return, for each client, an entry for every noisy result that its data went into: its sample count, if known."""
    releases, judged = defaultdict(list), []
    for record in stored:
        if by_server:
            for client in record.included if isinstance(record, records.GlobalModel) else ():
                releases[client].append(0)
        elif isinstance(record, records.LocalModel | records.MaskKey):
            releases[record.node_id].append(record.num_samples)
        elif isinstance(record, records.Decline) and record.reason == "out-of-range":
            judged.append(record.node_id)  # It trained, and this reason says something of the result.
    for client in filter(releases.__contains__, judged):
        releases[client].append(releases[client][0])
    return releases
