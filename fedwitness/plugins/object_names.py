"""The names under which a scenario holds Python objects, such as a class that was defined in a notebook.

A name is `object:Net@DIGITS`, with the start of the stored object's digest. It finds only an object that the user
has handed to this process, so a name in a run folder or on a ledger never loads anything by itself.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from ..errors import BadSetting

PREFIX = "object:"
DIGITS = 16
OBJECT_NAME = re.compile(rf"{PREFIX}(?P<label>\w+)@(?P<digits>[0-9a-f]{{{DIGITS}}})", re.ASCII)


class KnownObject(Protocol):
    """What `object_store` enters in `KNOWN`."""

    @property
    def path(self) -> Path: ...

    @property
    def sha256(self) -> str: ...

    @property
    def content(self) -> Any:
        """The class or function, the members of a module, or a factory that returns a copy of an instance."""


KNOWN: dict[str, KnownObject] = {}


def known_object(name: str) -> KnownObject:
    """Look up an object that the user has handed to this process."""
    if name not in KNOWN:
        advice = "Give the object to fedwitness.run, or name a scenario.yaml with its private/objects beside it."
        raise BadSetting("name", f"{name} is a Python object that is not stored here. {advice}")
    return KNOWN[name]


def object_names_in(values: Any) -> Iterator[str]:
    """Yield the names of objects anywhere in a scenario's plain values."""
    if isinstance(values, dict | list):
        for item in values.values() if isinstance(values, dict) else values:
            yield from object_names_in(item)
    elif isinstance(values, str) and values in KNOWN:
        yield values
