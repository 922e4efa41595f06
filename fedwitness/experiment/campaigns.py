"""Builds a scenario's attacks, each with its clients and rounds."""

from fedwitness.attacks.base import Attack
from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.privacy.base import PrivacyAttack
from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..plugins.experiments import ATTACK
from ..scenarios.schema import Scenario
from .data import blamed_on


def passive_attacks(scenario: Scenario) -> list[int]:
    """Return the index of each attack on privacy. Those run after training, and change nothing."""
    built = (ATTACK.build(entry, Attack) for entry in scenario.attacks)
    return [index for index, attack in enumerate(built) if isinstance(attack, PrivacyAttack)]


def campaign_of(scenario: Scenario, index: int, data: DataSet | None = None) -> Campaign:
    """Build one of the scenario's attacks. With `data`, it is checked against that and takes its own samples."""
    entry, samples = scenario.attacks[index], None
    attack: Attack = ATTACK.build(entry, Attack)
    clients = tuple(scenario.named_clients(entry.clients))
    with blamed_on(f"attacks.{index}"):
        attack.check_clients(tuple(scenario.client_ids), clients)
        if data:
            attack.check(data)
            if not isinstance(samples := attack.own_samples(data), Samples | None):
                raise TypeError(f"own_samples must return Samples, not {type(samples).__name__}")
    return Campaign(
        index=index,
        name=entry.name,
        attack=attack,
        clients=clients,
        from_round=entry.from_round,
        to_round=entry.to_round or scenario.rounds,
        direction=entry.direction or "upload",
        seed=scenario.seed,
        extra=scenario.extra,
        samples=samples,
        before_commitment=entry.before_commitment,
    )
