"""Works out from a ledger's records the ε that was spent, for summary.json and for an evidence folder."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.accounting import NoisySteps, epsilon_of
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.defenses.privacy import DpSgd, GaussianMechanism, ServerDp
from fedwitness.fl_nodes.learning.engine import Hyperparameters

RecordReader = Callable[[], Iterable[records.Record] | None]

# A client may give these reasons after it has trained, and they then say something of the result.
_AFTER_TRAINING = "out-of-range", "non-finite"


class _Release(NamedTuple):
    """How a client trained for one noisy result."""

    hyperparameters: Mapping[str, Any]
    num_samples: int | None


class PrivacySpent:
    """Works out ε from the records on the ledger. `read_records` gives them, or None if they cannot be had."""

    def __init__(self, defenses: Mapping[str, Defense], rounds: int, read_records: RecordReader) -> None:
        self._mechanism = next(((name, d) for name, d in defenses.items() if isinstance(d, GaussianMechanism)), None)
        self._read_records = read_records
        self._rounds = rounds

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
