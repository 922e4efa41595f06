"""Says in words which attacks a sweep's runs have. It reads their entries, and loads none of their code."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..runs.results import first_few
from .labels import short_label

#: One entry of a scenario's `attacks`, with its defaults.
Entry = Mapping[str, Any]

_SAID_APART = ("name", "clients", "from_round", "to_round")


def key_title(key: str, attacks: Sequence[Sequence[Entry]]) -> str:
    """Put the attack's name into a swept key such as `attacks.0.factor`, if it is the same in all runs."""
    if not (found := re.fullmatch(r"attacks\.(\d+)\.(.+)", key)):
        return key
    place = int(found[1])
    names = {short_label(run[place]["name"]) for run in attacks if place < len(run)}
    if len(names) != 1:
        return key
    (name,) = names
    is_repeated = any(sum(short_label(entry["name"]) == name for entry in run) > 1 for run in attacks)
    return f"{name} ({key})" if is_repeated else f"{name} {found[2]}"


def describe_attacks(attacks: Sequence[Sequence[Entry]]) -> list[tuple[str, str]]:
    """Return each attack's name and description. `attacks` holds each run's entries."""
    variants: dict[tuple[str, int], list[Entry]] = defaultdict(list)
    for run in attacks:
        names = [short_label(entry["name"]) for entry in run]
        for place, entry in enumerate(run):
            variants[names[place], names[:place].count(names[place])].append(entry)
    return [(name, _describe(entries, len(attacks))) for (name, _), entries in variants.items()]


def _describe(entries: list[Entry], runs: int) -> str:
    parts = [_either(_clients(entry["clients"]) for entry in entries), _either(map(_rounds, entries))]
    for key in dict.fromkeys(key for entry in entries for key in entry if key not in _SAID_APART):
        if any(entry.get(key) is not None for entry in entries):
            parts.append(f"{key} {_either(short_label(entry.get(key)) for entry in entries)}")
    return "; ".join([*parts, "in every run" if len(entries) == runs else f"in {len(entries)} of the {runs} runs"])


def _clients(clients: list[str] | int | float) -> str:
    if isinstance(clients, list):
        return "all clients" if clients == ["all"] else f"client{'s' * (len(clients) > 1)} {first_few(clients)}"
    return f"{clients} client{'s' * (clients != 1)}" if isinstance(clients, int) else f"{100 * clients:g}% of clients"


def _rounds(entry: Entry) -> str:
    first, last = entry["from_round"], entry["to_round"]
    if last is None:
        return "all rounds" if first == 1 else f"from round {first}"
    return f"round {first}" if first == last else f"rounds {first} to {last}"


def _either(options: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(options))
