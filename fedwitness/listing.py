"""Everything that a scenario can name."""

import inspect
from typing import Any

from fedwitness.fl_nodes.data.sets import DATA_SETS

from .scenarios.loading import BUNDLED
from .scenarios.plugins import AGGREGATOR, ATTACK, MODEL, PARTITION, Kind


def catalogue() -> dict[str, list[dict[str, Any]]]:
    """For each kind, a list of `name`, `about` and `parameters` (their defaults)."""
    return {
        "scenarios": [
            _entry(name, path.read_text("utf-8").removeprefix("# ")) for name, path in BUNDLED.items()
        ],
        "attacks": _plugins(ATTACK),
        "data": [_entry(name, data_set.about) for name, data_set in DATA_SETS.items()],
        "partitions": _plugins(PARTITION),
        "models": _plugins(MODEL),
        "aggregators": _plugins(AGGREGATOR),
    }


def _plugins(kind: Kind) -> list[dict[str, Any]]:
    factories = {name: kind.find(name) for name in kind.names()}
    return [
        _entry(
            name,
            inspect.getdoc(factory) or "",
            dict.fromkeys(kind.parameters(factory)) | kind.defaults(factory),
        )
        for name, factory in factories.items()
    ]


def _entry(name: str, text: str, parameters: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"name": name, "about": text.partition("\n")[0], "parameters": parameters or {}}
