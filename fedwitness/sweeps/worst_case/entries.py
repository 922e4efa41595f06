"""Reads the rules, attacks and skews that a user names, as a scenario's entries."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwitness.attacks.base import Attack
from fedwitness.fl_nodes.defenses.base import Aggregator, Defense

from ...errors import BadSetting, suggestion
from ...plugins.experiments import ATTACK
from ...plugins.files import split_file_reference
from ...plugins.object_names import OBJECT_NAME
from ...plugins.rules import AGGREGATOR, DEFENSE
from ...scenarios.file_parameters import with_anchored_files
from ...scenarios.objects import with_named_objects
from ...scenarios.overrides import anchored
from ...scenarios.schema import AttackEntry
from ...settings.groups import PlugIn
from ...settings.yaml_text import plain_copy, read_yaml
from .library import Entries

_AGGREGATOR, _DEFENSE = "server.aggregator", "defenses.0"


@dataclass(frozen=True)
class Rule:
    """Defences and an aggregator. `given` are the entries as they were named, which may be defences alone."""

    given: Entries
    defenses: Entries
    aggregator: dict[str, Any]


def read_rule(given: Any, faulty: int) -> Rule:
    """Read defences, followed by at most one aggregator. Each that takes the number of attackers is told `faulty`."""
    entries, defenses, aggregator = [], [], None
    for part in _parts(given):
        if aggregator:
            raise BadSetting("", "name the defences first, and then one aggregator, as in nnm+median")
        entries.append(entry := _entry(part, key := _rule_key(part)))
        kind = AGGREGATOR if key == _AGGREGATOR else DEFENSE
        count = "trim" if entry["name"] == "trimmed-mean" else "faulty"
        told = {count: faulty} if count in kind.parameters(kind.find(entry["name"])) else {}
        if key == _AGGREGATOR:
            aggregator = told | entry
        else:
            defenses.append(told | entry)
    return Rule(entries, defenses, aggregator or {"name": "fedavg"})


def read_attack(given: Any) -> Entries:
    """Read an attack, or several that the same clients make together."""
    entries = [_entry(part, "attacks.0") for part in _parts(given)]
    for entry in entries:
        if "clients" in entry:
            raise BadSetting("clients", "every attack has the same clients. Give their number with --attackers.")
        ATTACK.build(AttackEntry.check(entry), Attack)
    return entries


def read_skew(given: Any) -> dict[str, Any]:
    """Read a partition. A number is the `alpha` of `dirichlet`."""
    value = read_yaml(given) if isinstance(given, str) else given
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"name": "dirichlet", "alpha": float(value)}
    return _entry(value, "data.partition")


def _parts(given: Any) -> list[Any]:
    """Split `a+b`, or read a text in braces or brackets as YAML."""
    if isinstance(given, str):
        is_yaml = given.lstrip().startswith(("{", "["))
        given = read_yaml(given) if is_yaml else [part.strip() for part in given.split("+")]
    if not (parts := list(given) if isinstance(given, list | tuple) else [given]):
        raise BadSetting("", "the list is empty")
    return parts


def _entry(part: Any, key: str) -> dict[str, Any]:
    """Return the entry for that key of a scenario, with its objects stored and its paths made absolute."""
    value = anchored(plain_copy(with_named_objects(part, key)), Path.cwd(), key)
    PlugIn.check(value)
    value = with_anchored_files(value, {"": Path.cwd()}, key)
    return {"name": value} if isinstance(value, str) else value


def _rule_key(part: Any) -> str:
    """Return the key of a scenario at which this rule belongs."""
    found = part.get("name") if isinstance(part, Mapping) else part
    if isinstance(found, str):
        if found in AGGREGATOR.names() or found in DEFENSE.names():
            return _AGGREGATOR if found in AGGREGATOR.names() else _DEFENSE
        if not (split_file_reference(found) or OBJECT_NAME.fullmatch(found)):
            nearest = suggestion(found, [*AGGREGATOR.names(), *DEFENSE.names()])
            raise BadSetting("", f"no aggregator or defence has this name. {nearest} Your own is file.py:Object.")
        found = AGGREGATOR.find(anchored(found, Path.cwd(), _AGGREGATOR))
    for base, key in (Aggregator, _AGGREGATOR), (Defense, _DEFENSE):
        if issubclass(found if isinstance(found, type) else type(found), base):
            return key
    raise BadSetting("", "it must name a subclass of fedwitness.Aggregator or of fedwitness.Defense")
