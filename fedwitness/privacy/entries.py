"""Picks the attacks on privacy out of an experiment's attacks, and names them."""

import re
from collections import Counter

from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.privacy.base import PrivacyAttack

from ..experiment.experiment import Experiment
from ..plugins.files import public_name


def privacy_attacks(experiment: Experiment) -> list[tuple[Campaign, PrivacyAttack]]:
    return [(one, one.attack) for one in experiment.campaigns if isinstance(one.attack, PrivacyAttack)]


def member_of(attack: PrivacyAttack) -> str | None:
    """Return the client that observes, if the observer is a member."""
    if attack.observer != "member":
        return None
    return "client-0" if attack.member is None else attack.member


def victims_of(campaign: Campaign, attack: PrivacyAttack) -> list[str]:
    """Return the entry's `clients`. A member is never its own victim."""
    return [client for client in campaign.clients if client != member_of(attack)]


def observer_name(attack: PrivacyAttack) -> str:
    return attack.observer + "-with-local-models" * attack.with_local_models


def column_names(attacks: list[tuple[Campaign, PrivacyAttack]]) -> list[str]:
    """Name a column after each attack. Equal names get their observers, and then their places in the scenario."""
    names = [public_name(campaign.name).rpartition(":")[2] for campaign, _ in attacks]
    for endings in [observer_name(attack) for _, attack in attacks], [str(one.index) for one, _ in attacks]:
        counts = Counter(names)
        names = [f"{name}_{end}" if counts[name] > 1 else name for name, end in zip(names, endings, strict=True)]
    return [re.sub(r"\W+", "_", name) for name in names]
