"""The scenarios of the attack matrix, by table and by row."""

from pathlib import Path
from typing import Any

from fedwitness.attacks.registry import ATTACKS
from fedwitness.attacks.secure_checks import why_unfit
from scripts import side_doors

Scenario = dict[str, Any]
Table = dict[str, Scenario]

BASE: Scenario = {
    "rounds": 6,
    "data": {"partition": {"name": "dirichlet", "alpha": 0.5}},
    "clients": {"count": 8},
    "server": {"fetch_timeout": 3},
    "metrics": ["class-accuracy"],
    "workers": 1,
    "report": False,
}
SECURE: Scenario = {"secure_aggregation": True}
_BEFORE = {"before_commitment": True}
# These would not act within six rounds, or would wait out ten minutes in each.
_CHOOSING = {"clients": "all", "count": 2, "watch": 2}
_ENTRIES = {"nlafl": _CHOOSING, "ledger-nlafl": _CHOOSING}
_SHORT_ROUNDS = {"server": {"round_timeout": 6}}
_ON_TEXT = {
    "data": BASE["data"] | {"name": f"{Path(__file__).absolute().with_name('topics.py')}:topics"},
    "model": "text-cnn",
    "clients": BASE["clients"] | {"learning_rate": 0.2},
}
_SETTINGS = {"text-backdoor": _ON_TEXT, "eclipse": _SHORT_ROUNDS, "stale-gateway": _SHORT_ROUNDS}

SIDE_DOORS = list(side_doors.DOORS)
CAREFUL = ["forge-figures", "change-rate", "repeat-samples"]
EVASIVE = ["evasive-poison", "evasive-backdoor"]
_FOLDERS = {
    name: attack.__module__.split(".")[2]
    for name, attack in ATTACKS.items()
    if name not in (*SIDE_DOORS, *CAREFUL, *EVASIVE, "lying-witness")
}
POISONING = [name for name, folder in _FOLDERS.items() if folder in ("data", "model")]
ON_THE_EXCHANGE = [name for name, folder in _FOLDERS.items() if folder in ("traffic", "ledger", "server")]
_CLEAN_SPLITS = [
    {"partition": "iid"},
    {"partition": {"name": "dirichlet", "alpha": 0.5}},
    {"partition": {"name": "dirichlet", "alpha": 0.1}},
    {"partition": {"name": "shards", "per_client": 2}},
    {"partition": {"name": "target-class", "holders": 2}, "samples_per_client": 300},
]


def attacked(name: str, entry: Scenario | None = None, **settings: Any) -> Scenario:
    if name in SIDE_DOORS:  # Its model and its clients leave each side door open.
        scenario = side_doors.scenario("fedavg", name)
        attacks = [scenario["attacks"][0] | (entry or {})]
        return scenario | settings | {"metrics": BASE["metrics"], "attacks": attacks}
    attack = {"name": name, "clients": 2} | _ENTRIES.get(name, {}) | (entry or {})
    return BASE | _SETTINGS.get(name, {}) | settings | {"attacks": [attack]}


def _row(name: str, every: Scenario | None = None, settings: Scenario | None = None, **entry: Any) -> Table:
    """Return one row. Its label shows `entry`, and not `every`, which all of the table's entries have."""
    shown = (f"`{key}: {str(value).lower()}`" for key, value in entry.items())
    return {", ".join([f"`{name}`", *shown]): attacked(name, (every or {}) | entry, **settings or {})}


def _rows(names: list[str], every: Scenario | None = None, settings: Scenario | None = None) -> Table:
    return {label: scenario for name in names for label, scenario in _row(name, every, settings).items()}


def _careful_cheats(settings: Scenario) -> Table:
    copy, scale = _row("copy-update", None, settings, noise=0.1), _row("scale", None, settings, factor=1.5)
    return copy | scale | _rows(CAREFUL, None, settings)


def _poisoned_before() -> Table:
    one_class = _row("label-flip", _BEFORE, source=7, target=9)
    backdoors = ["backdoor", "dba", "blended", "edge-case", "text-backdoor"]
    return one_class | _rows(["label-flip", "label-noise", *backdoors, "scale-inputs"], _BEFORE)


def _evasive() -> Table:
    with_less = _row("evasive-poison", knowledge="partial") | _row("evasive-backdoor", knowledge="partial")
    return _rows(EVASIVE) | with_less | _row("evasive-backdoor", mask=False)


def _lost_models(settings: Scenario) -> Table:
    rows = _row("censor", None, settings, reason="unreachable")
    rows |= _row("censor", None, settings, reason="unreachable", calls_witnesses=True)
    for loss in "drop", "withhold":
        scenario = attacked(loss, {"clients": ["client-0"]}, **settings)
        liar = {"name": "lying-witness", "clients": ["client-1"]}
        rows[f"`lying-witness`, beside `{loss}`"] = scenario | {"attacks": [liar, *scenario["attacks"]]}
    return rows


def plain_tables() -> dict[str, Table]:
    return {
        "On the exchange and the protocol": _rows(ON_THE_EXCHANGE),
        "Against the witnesses": _lost_models({}),
        "On data and updates": _rows(POISONING) | _row("label-flip", source=7, target=9),
        "Poisoned before the commitment": _poisoned_before(),
        "Careful cheats": _careful_cheats({}) | _row("free-ride", std=0.003),
        "Attackers that know the audit": _evasive(),
        "Through side doors": _rows(SIDE_DOORS),
        "With other settings": {
            "`eavesdrop`, without TLS": attacked("eavesdrop", network={"tls": False}),
            "`replay`, without TLS": attacked("replay", network={"tls": False}),
            "`drop`, against `reroute`": attacked("drop", defenses=["reroute"]),
            **_row("inflate-samples", at_join=False),
            **_row("rewrite-history", cut=True, from_round=4),
        },
    }


def secure_tables() -> dict[str, Table]:
    """Return the attacks on secure aggregation, and the others that it does not refuse."""
    on_its_steps, others = Table(), Table()
    for name, entries in {
        "false-sum": [{}, {"how": "omit"}, {"how": "double"}, {"tag": "false-sum"}],
        "isolate-client": [{}, {"how": "roster"}, {"how": "recover"}, {"how": "retry"}],
        "inconsistent-models": [{}, {"how": "settings"}],
        "bad-shares": [{}, {"how": "unreadable"}, {"how": "tag"}, {"how": "seed"}],
        "junk-vector": [{}, {"spread": 0.01}],
        "drop-out": [{}, {"at": "open"}],
    }.items():
        for entry in entries:
            on_its_steps |= _row(name, {"clients": 1}, SECURE, **entry)
    for name in (*ON_THE_EXCHANGE, *POISONING, *SIDE_DOORS):
        entry = {"knowledge": "partial"} if ATTACKS[name]().sees_honest else {}
        if not why_unfit(ATTACKS[name](**entry), is_secure=True):
            others |= _row(name, entry, SECURE)
    others["`eavesdrop`, without TLS"] = attacked("eavesdrop", network={"tls": False}, **SECURE)
    in_groups = {"secure_aggregation": {"groups": 8}, "clients": {"count": 16}}
    return {
        "On secure aggregation": on_its_steps,
        "The other attacks under secure aggregation": others | _careful_cheats(SECURE) | _lost_models(SECURE),
        "Poisoned before the commitment, in one sum": _rows(["label-flip", "backdoor"], _BEFORE, SECURE),
        "Poisoned before the commitment, in eight groups": _rows(["label-flip", "backdoor"], _BEFORE, in_groups),
    }


def clean_runs() -> list[Scenario]:
    larger = BASE | {"rounds": 10, "clients": {"count": 10}}
    return [larger | {"seed": seed, "data": _CLEAN_SPLITS[seed % len(_CLEAN_SPLITS)]} for seed in range(20)]
