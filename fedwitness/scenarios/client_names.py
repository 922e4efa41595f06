"""Checks the names that a scenario gives its clients."""

import re
from collections.abc import Sequence
from typing import Any

from fedwitness.chaincode.fields import NAME_PATTERN

# A client with one of these names would share a key file, an address, a state folder or a word in a command.
_RESERVED = {
    "server": "the server",
    r"gateway(-\d+)?": "a gateway",
    r"ca\..*": "a certificate authority",
    r"interceptor(-\d+)?|colluders": "the attacks",
    "metrics": "the metrics' stored state",
    r"group-\d+": "a group of secure aggregation",
    "all": "the list of all clients",
    "client|round|if": "the debugger's commands",
}
_MOST_LISTED = 12


def checked_names(value: Any) -> list[str]:
    """Return `clients.names` as a list, or raise `ValueError`."""
    if not isinstance(value, list) or not value:
        raise ValueError(f"give a list such as [north, south], not {value!r:.60}")
    seen: dict[str, str] = {}
    for name in value:
        if not isinstance(name, str) or name.isdecimal():
            raise ValueError(f"{name!r:.60} is not a name. Use a word, such as north or site-1.")
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(
                f"{name!r:.80} cannot be a name. Use up to 63 of A-Z, a-z, 0-9, '.', '_' and '-', "
                "starting with a letter or a digit."
            )
        for pattern, use in _RESERVED.items():
            if re.fullmatch(pattern, name, re.IGNORECASE):
                raise ValueError(f"the name {name!r} is reserved for {use}")
        if (earlier := seen.get(name.lower())) == name:
            raise ValueError(f"{name!r} is listed twice")
        if earlier:
            raise ValueError(f"{earlier!r} and {name!r} differ only in case, so they could not each have a folder")
        seen[name.lower()] = name
    return value


def no_such_client(name: str, names: Sequence[str] | None, count: int) -> str:
    """Say that `name` is none of a scenario's clients, and which those are."""
    if names is None:
        known = f"The clients are client-0 to client-{count - 1}."
    else:
        known = f"The clients are {', '.join(names[:_MOST_LISTED])}{', ...' if count > _MOST_LISTED else '.'}"
    return f"there is no {name!r:.80}. {known}"
