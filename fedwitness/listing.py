"""Lists everything that a scenario can name."""

import inspect
import re
from typing import Any

from .plugins.kind import Factory, Kind
from .scenarios.loading import BUNDLED
from .scenarios.own_code import KINDS


def catalogue() -> dict[str, list[dict[str, Any]]]:
    """List the bundled scenarios and each kind's plug-ins, with `name`, `about`, default `parameters` and `paper`."""
    scenarios = [_entry(name, path.read_text("utf-8").removeprefix("# "), {}) for name, path in BUNDLED.items()]
    plugins = {
        kind.group.removeprefix("fedwitness."): [_plugin(kind, name, kind.find(name)) for name in kind.names()]
        for kind in KINDS.values()
    }
    return {"scenarios": scenarios, **plugins}


def _plugin(kind: Kind, name: str, factory: Factory) -> dict[str, Any]:
    return _entry(name, inspect.getdoc(factory) or "", dict.fromkeys(kind.parameters(factory)) | kind.defaults(factory))


def _entry(name: str, text: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Describe one item. Its paper is what follows "Source:" in a docstring, up to its year."""
    paper = re.search(r"^Source: (.*?(, \d{4}|\")(?=\.$))", text, re.MULTILINE | re.DOTALL)
    return {
        "name": name,
        "about": text.partition("\n")[0],
        "parameters": parameters,
        "paper": paper and " ".join(paper[1].split()),
    }
