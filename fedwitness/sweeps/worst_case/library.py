"""The attacks and the rules that a worst case uses by default. Each is a list of a scenario's entries."""

from typing import Any

Entries = list[dict[str, Any]]

SKEWS = ("iid", 1, 0.1)
SEEDS = 3
SCENARIO = {"rounds": 10, "clients": {"count": 10}}

_BACKDOORS = (
    "backdoor",
    "dba",
    "neurotoxin",
    "blended",
    "edge-case",
    "a3fl",
    "constrain-and-scale",
    "evasive-backdoor",
    "text-backdoor",
)

#: The built-in attacks on data or updates that are not in `default_attacks`, by the reason.
NOT_BY_DEFAULT = {
    "it goes for a part of the model that no rule is shown": (
        "write-frozen",
        "poison-buffers",
        "negative-variance",
        "scale-inputs",
    ),
    "it cheats on the protocol or saves work, and does not try to harm the model": (
        "free-ride",
        "copy-update",
        "stale-update",
        "change-rate",
        "repeat-samples",
    ),
    "it is label-flip, unless the scenario's clients decline on a claimed accuracy": ("lone-attacker",),
}

STANDARD_RULES = (
    "fedavg",
    "median",
    "trimmed-mean",
    "geometric-median",
    "krum",
    "flame",
    "dnc",
    "signguard",
    "arc+nnm+trimmed-mean",
    "bucketing+geometric-median",
)


def default_attacks(clients: int, attackers: int, cohort: int) -> list[Entries]:
    """Return the attacks for that many attackers among that many clients, of which a round has `cohort`."""
    alone: Entries = [
        {"name": "label-flip"},
        {"name": "label-noise", "rate": 1},
        {"name": "sign-flip", "factor": 4},
        {"name": "noise"},
        # ByzFL's strength. The paper's is 0 for 2 attackers of 10, which would send the honest mean.
        {"name": "alie", "z": 1.5},
        {"name": "alie", "z": -1.5},
        {"name": "alie", "z": "best"},
        {"name": "ipm"},
        {"name": "ipm", "epsilon": "best"},
        {"name": "min-max"},
        {"name": "min-sum"},
        # Which of the directions does more harm depends on the model.
        {"name": "min-sum", "against": "std"},
        {"name": "min-sum", "against": "sign"},
        {"name": "mimic"},
        {"name": "evasive-poison"},
        # Both, since a scenario picks the variant by the aggregator's name, which says nothing of a user's rule.
        {"name": "fang", "against": "trimmed-mean"},
        {"name": "fang", "against": "krum"},
        *({"name": name} for name in _BACKDOORS),
    ]
    # An attacker that is alone in its round replaces the model at the size of the cohort, and overshoots beyond that.
    factor = max(2, min(round(clients / attackers), cohort))
    replacement: Entries = [{"name": "backdoor"}, {"name": "scale", "factor": factor}]
    return [*([entry] for entry in alone), replacement]
