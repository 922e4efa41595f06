"""The dicts in which plug-ins keep things. Apart from `memory`, since the audit may not import pickle."""

from collections.abc import Sequence
from typing import Any

Part = dict[Any, Any]


def put_back(parts: Sequence[Part], earlier: Sequence[Part]) -> None:
    """In place, since the plug-ins hold on to their parts."""
    for part, values in zip(parts, earlier, strict=True):
        part.clear()
        part.update(values)
