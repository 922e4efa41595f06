"""Collects what each attack really did, for truth.json."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fedwitness.attacks.base import IDLE_ACTIONS
from fedwitness.fl_nodes.events import AttackActed

from ..runs.results import AttackTruth
from ..scenarios.schema import Scenario
from .campaigns import passive_attacks

# Acts after which a client's model may well be missing.
_BLOCKING_ACTIONS = (
    "drop",
    "reset",
    "delay",
    "modify",
    "serve-local",
    "serve-global",
    "showing",
    "silence",
    "phase-reply",
    "exclude",
)
# Acts in the steps of a secure round, which a resumed run does not play again.
_STEP_ACTIONS = ("vector", "serve-local", "phase-reply", "silence", "phase-request", "exclude", "refused", "sum")


class _Act(NamedTuple):
    round_id: int
    node_id: str
    action: str
    detail: str


def _has_acted(acts: Iterable[_Act]) -> bool:
    return any(act.action not in IDLE_ACTIONS for act in acts)


class GroundTruth:
    """The acts of each of a scenario's attacks. An act that is reported twice counts once."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._acts: list[set[_Act]] = [set() for _ in scenario.attacks]

    def add(self, event: AttackActed) -> None:
        self._acts[event.attack].add(_Act(event.round_id, event.node_id, event.action, event.detail or ""))

    def inherit(self, attacks: Iterable[AttackTruth], last_round: int) -> None:
        """Take over another run's acts, up to and including that round."""
        for acts, attack in zip(self._acts, attacks, strict=False):
            acts.update(
                _Act(a.round_id, a.node_id, a.action, a.detail) for a in attack.acts if a.round_id <= last_round
            )

    def forget_from(self, round_id: int) -> None:
        """Drop the acts of that round and of all later ones, but for those in that round's secure steps."""
        kept = _STEP_ACTIONS if self._scenario.secure_aggregation else ()
        self._acts = [{act for act in acts if act.round_id < round_id + (act.action in kept)} for acts in self._acts]

    def idle_attacks(self) -> list[int]:
        """Return the index of each attack that was meant to change something, and did not."""
        passive = passive_attacks(self._scenario)
        return [n for n, acts in enumerate(self._acts) if n not in passive and not _has_acted(acts)]

    def blocked_transfers(self) -> set[tuple[int, str]]:
        """Return each (round, node) whose model an attack may have kept from arriving."""
        return {(act.round_id, act.node_id) for acts in self._acts for act in acts if act.action in _BLOCKING_ACTIONS}

    def as_json(self) -> list[dict[str, Any]]:
        """Return the list `attacks` of truth.json."""
        return [
            entry.model_dump(include={"name", "from_round", "to_round", "before_commitment"})
            | {
                "clients": self._scenario.named_clients(entry.clients),
                "acted": _has_acted(self._acts[n]),
                "acts": [
                    {"round_id": round_id, "node_id": node_id, "action": action}
                    | ({"detail": detail} if detail else {})
                    for round_id, node_id, action, detail in sorted(self._acts[n])
                ],
            }
            for n, entry in enumerate(self._scenario.attacks)
        ]
