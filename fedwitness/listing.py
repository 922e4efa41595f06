"""Everything that a scenario can name."""

import inspect
import re
from typing import Any

from .plugins.experiments import ATTACK, DATA, METRIC, MODEL, PARTITION
from .plugins.kind import Factory, Kind
from .plugins.rules import AGGREGATOR, DEFENSE, SELECTOR
from .scenarios.loading import BUNDLED

_KINDS = {
    "attacks": ATTACK,
    "aggregators": AGGREGATOR,
    "defenses": DEFENSE,
    "selectors": SELECTOR,
    "metrics": METRIC,
    "data": DATA,
    "partitions": PARTITION,
    "models": MODEL,
}


def catalogue() -> dict[str, list[dict[str, Any]]]:
    """For each kind, a list of `name`, `about`, `parameters` (their defaults) and `paper`."""
    scenarios = [_entry(name, path.read_text("utf-8").removeprefix("# "), {}) for name, path in BUNDLED.items()]
    plugins = {title: [_plugin(kind, name, kind.find(name)) for name in kind.names()] for title, kind in _KINDS.items()}
    return {"scenarios": scenarios, **plugins}


def _plugin(kind: Kind, name: str, factory: Factory) -> dict[str, Any]:
    return _entry(name, inspect.getdoc(factory) or "", dict.fromkeys(kind.parameters(factory)) | kind.defaults(factory))


def _entry(name: str, text: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """The paper is what follows "Source:" in a docstring, up to its year."""
    paper = re.search(r"^Source: (.*?(, \d{4}|\")(?=\.$))", text, re.MULTILINE | re.DOTALL)
    return {
        "name": name,
        "about": text.partition("\n")[0],
        "parameters": parameters,
        "paper": paper and " ".join(paper[1].split()),
    }
