"""Runs an attack's `measure` as a metric, and lets it read what the attack has learned on its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.objectives.metrics import MetricContext

from .base import CLIENT_HOOKS, SERVER_HOOKS, MeasureContext, overridden
from .campaign import Campaign
from .collusion import COLLUDERS


@dataclass(frozen=True)
class AttackMetric:
    campaign: Campaign
    server_id: str
    state_folder: StateFolder | None

    def __call__(self, context: MetricContext) -> Mapping[str, float | None]:
        known = MeasureContext(**vars(context), read_states=lambda: self.states(context.round_id))
        return self.campaign.attack.measure(known)

    def states(self, round_id: int) -> dict[str, dict[Any, Any]]:
        """Read the attack's state on each node. A node stores that before it answers, so the round's is complete."""
        attack, states = self.campaign.attack, {}
        owners = list(self.campaign.clients) if overridden(attack, CLIENT_HOOKS) else []
        owners += [COLLUDERS] * bool(overridden(attack, ("attack_together",)))
        owners += [self.server_id] * bool(overridden(attack, SERVER_HOOKS))
        for owner in owners if self.state_folder else ():
            assert self.state_folder
            if state := (self.state_folder.read(owner, round_id + 1) or {}).get(self.campaign.state_name):
                states[owner] = state
        return states
