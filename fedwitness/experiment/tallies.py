"""Works out figures that span rounds: each filter's detection rates, and the privacy spent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from fedwitness.attacks.base import CLIENT_HOOKS, Attack, overridden
from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.accounting import NoisySteps, epsilon_of
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.defenses.privacy import DpSgd, GaussianMechanism, ServerDp
from fedwitness.fl_nodes.events import RuleApplied
from fedwitness.fl_nodes.learning.engine import Hyperparameters

from ..plugins.experiments import ATTACK
from ..plugins.rules import DEFENSE
from ..scenarios.schema import Scenario

RecordReader = Callable[[], Iterable[records.Record] | None]

_RATES = {"true_positive_rate": True, "false_positive_rate": False}
# A client may give these reasons after it has trained, and they then say something of the result.
_AFTER_TRAINING = "out-of-range", "non-finite"


class _Release(NamedTuple):
    """How a client trained for one noisy result."""

    hyperparameters: Mapping[str, Any]
    num_samples: int | None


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
    """Works out ε from the records on the ledger. `read_records` gives them, or None if they cannot be had."""

    def __init__(self, scenario: Scenario, read_records: RecordReader) -> None:
        built = ((entry.name, DEFENSE.build(entry, Defense)) for entry in scenario.defenses)
        self._mechanism = next(((name, d) for name, d in built if isinstance(d, GaussianMechanism)), None)
        self._read_records = read_records
        self._rounds = scenario.rounds

    def summary(self) -> dict[str, Any] | None:
        """Return `privacy` of summary.json, for the client that spent most, or None if no defence adds noise."""
        if self._mechanism is None:
            return None
        name, mechanism = self._mechanism
        summary: dict[str, Any] = {"defense": name, "epsilon": None, "delta": mechanism.delta, "releases": None}
        summary["target_epsilon"] = mechanism.epsilon
        if (stored := self._read_records()) is not None:
            releases = _releases(stored, by_server=isinstance(mechanism, ServerDp))
            spent = {client: self._spent(mechanism, releases[client]) for client in records.in_node_order(releases)}
            if all(figures["epsilon"] is not None for figures in spent.values()):
                nothing = {"epsilon": 0.0, "releases": 0}
                summary |= max(spent.values(), key=itemgetter("epsilon", "releases"), default=nothing)
            if isinstance(mechanism, DpSgd):
                summary["clients"] = spent
        return summary | {"accountant": mechanism.accountant, "covers": mechanism.covers}

    def _spent(self, mechanism: GaussianMechanism, releases: list[_Release]) -> dict[str, Any]:
        """Return one client's figures. Its ε is None if a record claims training that an honest client would refuse."""
        try:
            rounds = Counter(self._cost(mechanism, release) for release in releases)
        except (TypeError, ValueError):
            return {"epsilon": None, "releases": len(releases)}
        parts = [replace(cost, count=cost.count * times) for cost, times in rounds.items()]
        spent = {
            "epsilon": epsilon_of(*parts, delta=mechanism.delta),
            "releases": len(releases),
            "noise_multiplier": min(part.noise_multiplier for part in parts),
        }
        if isinstance(mechanism, DpSgd):
            spent |= {"sample_rate": max(p.sample_rate for p in parts), "steps": sum(p.count for p in parts)}
        return spent

    def _cost(self, mechanism: GaussianMechanism, release: _Release) -> NoisySteps:
        if not isinstance(mechanism, DpSgd):
            return NoisySteps(1, mechanism.noise(self._rounds))
        if release.num_samples is None:
            raise ValueError("the client's sample count is not known")
        return mechanism.round_cost(self._rounds, Hyperparameters.read(release.hyperparameters), release.num_samples)


def _releases(stored: Iterable[records.Record], *, by_server: bool) -> dict[str, list[_Release]]:
    """Return, for each client, every noisy result that its data went into."""
    releases: dict[str, list[_Release]] = defaultdict(list)
    asked, joined_with, declines = {}, {}, []
    for record in stored:
        if by_server:
            for client in record.included if isinstance(record, records.GlobalModel) else ():
                releases[client].append(_Release({}, None))
        elif isinstance(record, records.LocalModel | records.MaskKey):
            releases[record.node_id].append(_Release(record.hyperparameters, record.num_samples))
        elif isinstance(record, records.GlobalModel):
            asked[record.round_id] = record.hyperparameters
        elif isinstance(record, records.Join):
            joined_with[record.node_id] = record.num_samples
        elif isinstance(record, records.Decline) and record.reason in _AFTER_TRAINING:
            declines.append(record)
    for one in declines:
        releases[one.node_id].append(_Release(asked.get(one.round_id, {}), joined_with.get(one.node_id)))
    return releases
