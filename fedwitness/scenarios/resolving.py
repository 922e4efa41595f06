"""Checks what spans several keys, and fills in every default, the plug-ins' own included."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedwitness.attacks.base import CLIENT_HOOKS, SERVER_HOOKS, TRAFFIC_HOOKS, Attack, overridden
from fedwitness.fl_nodes.data.sets import DATA_SETS

from ..errors import BadSetting, suggestion
from .plugins import AGGREGATOR, ATTACK, DEFENSE, MODEL, PARTITION, Kind
from .schema import AttackEntry, PlugIn, Scenario

_HOOKS = (*CLIENT_HOOKS, *SERVER_HOOKS, *TRAFFIC_HOOKS)


@contextmanager
def at(key: str) -> Iterator[None]:
    try:
        yield
    except BadSetting as error:
        raise error.under(key) from error.__cause__


def resolve(values: Any) -> Scenario:
    scenario = Scenario.check(values)
    _check_counts(scenario)
    if (name := scenario.data.name) not in DATA_SETS:
        raise BadSetting("data.name", f"no data set is named {name!r:.80}. {suggestion(name, DATA_SETS)}")
    if scenario.data.path and "name" not in scenario.data.model_fields_set:
        raise BadSetting(
            "data.name", "name the data set that data.path holds, such as mnist or fashion-mnist"
        )
    if scenario.ledger.name != "fabric" and (keys := scenario.ledger.model_dump(exclude_defaults=True)):
        raise BadSetting(f"ledger.{min(keys)}", "this is a setting of Fabric. Add `name: fabric` beside it.")
    for n, rule in enumerate(scenario.clients.decline):
        with at(f"clients.decline.{n}"):
            _check_clients(rule.clients, scenario)

    filled = scenario.model_dump()
    filled["clients"]["per_round"] = scenario.cohort_size
    filled["model"] = _filled("model", MODEL, scenario.model)
    filled["data"]["partition"] = _filled("data.partition", PARTITION, scenario.data.partition)
    filled["server"]["aggregator"] = _filled("server.aggregator", AGGREGATOR, scenario.server.aggregator)
    filled["defenses"] = [
        _filled(f"defenses.{n}", DEFENSE, entry) for n, entry in enumerate(scenario.defenses)
    ]
    for n, entry in enumerate(scenario.attacks):
        with at(f"attacks.{n}"):
            filled["attacks"][n] = _filled_attack(entry, scenario)
    return Scenario.check(filled)


def as_written(scenario: Scenario) -> dict[str, Any]:
    """As `scenario.yaml` holds it: a plug-in with no parameters is its bare name."""
    values = scenario.model_dump()
    for section, key in (values, "model"), (values["data"], "partition"), (values["server"], "aggregator"):
        if section[key].keys() == {"name"}:
            section[key] = section[key]["name"]
    values["ledger"] = scenario.ledger.model_dump(exclude_none=True)
    if values["ledger"].keys() == {"name"}:
        values["ledger"] = scenario.ledger.name
    if scenario.anchor:
        values["anchor"]["rpc"] = None  # A node's URL often holds an access key, and run folders get shared.
    for attack in values["attacks"]:
        if attack["direction"] is None:
            del attack["direction"]
    return values


def _check_counts(scenario: Scenario) -> None:
    count, cohort = scenario.clients.count, scenario.cohort_size
    if cohort > count:
        raise BadSetting("clients.per_round", f"{cohort} is more than clients.count, which is {count}")
    if (needed := scenario.server.min_clients) > cohort:
        raise BadSetting("server.min_clients", f"{needed} is more than the {cohort} clients of a round")


def _check_clients(names: list[str], scenario: Scenario) -> None:
    if names != ["all"] and (strangers := set(names).difference(scenario.client_ids)):
        last = scenario.client_ids[-1]
        raise BadSetting(
            "clients", f"there is no {min(strangers)!r:.80}. The clients are client-0 to {last}."
        )


def _filled(key: str, kind: Kind, entry: PlugIn) -> dict[str, Any]:
    with at(key):
        kind.bind(entry)
        values = entry.model_dump()
        return values | kind.defaults(kind.find(entry.name)) | entry.parameters


def _filled_attack(entry: AttackEntry, scenario: Scenario) -> dict[str, Any]:
    _check_clients(entry.clients, scenario)
    if entry.to_round is not None and entry.to_round < entry.from_round:
        raise BadSetting("to_round", f"{entry.to_round} comes before from_round, which is {entry.from_round}")
    attack = ATTACK.build(entry)
    if not isinstance(attack, Attack):
        raise BadSetting("name", f"{entry.name} must be a subclass of fedwitness.Attack")
    for name in dir(type(attack)):
        if name.startswith("attack_") and name not in _HOOKS and callable(getattr(attack, name)):
            raise BadSetting(
                "name", f"{entry.name} defines {name}, which is no hook. {suggestion(name, _HOOKS)}"
            )
    on_traffic = bool(overridden(attack, TRAFFIC_HOOKS))
    if entry.direction and not on_traffic:
        raise BadSetting("direction", f"{entry.name} does not act on traffic. Remove this key.")
    return _filled("", ATTACK, entry) | {"direction": (entry.direction or "upload") if on_traffic else None}
