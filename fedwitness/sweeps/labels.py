"""Short names for a sweep's values."""

import json
from typing import Any

from ..plugins.files import public_name


def labels_of(options: list[Any]) -> list[Any]:
    """A plug-in is known by its name alone, unless that does not tell it from another option."""
    for detail in range(2):
        labels = [_label(option, detail) for option in options]
        if len(set(map(str, labels))) == len(labels):
            return labels
    return [json.dumps(option, default=str) for option in options]


def _label(value: Any, detail: int) -> Any:
    if isinstance(value, list):
        return "+".join(str(_label(item, detail)) for item in value) or "none"
    if isinstance(value, dict):
        settings = ", ".join(f"{key}={_label(item, detail)}" for key, item in value.items() if key != "name")
        if "name" not in value:
            return settings
        return f"{_label(value['name'], detail)}({settings})" if detail and settings else _label(value["name"], detail)
    if isinstance(value, str):
        return public_name(value).rpartition(".py:")[2]
    return value if type(value) in (int, float) else str(value).lower()
