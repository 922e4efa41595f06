"""The plug-ins that a task declares on the ledger, and that the audit runs again."""

import os
from typing import Any

from fedwitness.fl_nodes.algorithms.optimizers import OPTIMIZERS
from fedwitness.fl_nodes.algorithms.registry import ALGORITHMS
from fedwitness.fl_nodes.algorithms.schedules import SCHEDULES
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS, DEFENSES
from fedwitness.fl_nodes.selection.uniform import SELECTORS

from ..settings.groups import PlugIn
from .digests import content_digest, joint_digest
from .files import public_name, source_digest
from .helpers import helper_files
from .kind import Kind
from .parameters import Text, named_files, with_texts

_FEDOPT = {"fedavgm": "momentum", "fedadam": "adam", "fedyogi": "yogi", "fedadagrad": "adagrad"}
_FEDOPT["fedopt"] = f"one of {', '.join(_FEDOPT.values())}"
_OPTIMIZER_HINTS = {name: f"For this method, set server.optimizer to {ours}." for name, ours in _FEDOPT.items()}
_ALGORITHM_HINTS = {name: f"For this method, set algorithm to {name}." for name in ALGORITHMS}
_SECURE_HINTS = dict.fromkeys(
    ("secure-aggregation", "secure_aggregation", "secagg"), "For this, set `secure_aggregation: true` at the top level."
)
_RATE_HINTS = {
    **dict.fromkeys(("eta", "lr", "learning_rate", "server_learning_rate"), "Set server.learning_rate instead."),
    "eta_l": "Set clients.learning_rate instead.",
}

AGGREGATOR = Kind(
    "aggregator", AGGREGATORS, "fedwitness.aggregators", name_hints=_OPTIMIZER_HINTS | _ALGORITHM_HINTS | _SECURE_HINTS
)
DEFENSE = Kind("defence", DEFENSES, "fedwitness.defenses", name_hints=_SECURE_HINTS)
SELECTOR = Kind("selector", SELECTORS, "fedwitness.selectors")
ALGORITHM = Kind("algorithm", ALGORITHMS, "fedwitness.algorithms", name_hints=_OPTIMIZER_HINTS)
OPTIMIZER = Kind(
    "server optimiser", OPTIMIZERS, "fedwitness.optimizers", name_hints=_OPTIMIZER_HINTS, key_hints=_RATE_HINTS
)
SCHEDULE = Kind("schedule", SCHEDULES, "fedwitness.schedules")

# A rule has 64 digests. The other half is left to its parameters.
_MOST_HELPERS = 32


def declaration(kind: Kind, entry: PlugIn) -> dict[str, Any]:
    """Return a rule's fields on the ledger: its files by name and digest, without the user's folders."""
    digests = {key: digest for key, file in named_files(kind, entry).items() if (digest := content_digest(file))}
    return {
        "name": public_name(entry.name),
        "parameters": with_texts(kind, entry, _public_path),
        "source_sha256": source_digest(entry.name),
        "files_sha256": digests | helper_digests(entry.name),
    }


def helper_digests(name: str) -> dict[str, str]:
    """Return the digests of the modules that a rule imports, by file name. Files of one name share a digest."""
    helpers = [file for file in helper_files(name) if file.stat().st_size]
    is_too_many = len({file.name for file in helpers}) > _MOST_HELPERS
    by_name: dict[str, list[str]] = {}
    for file in helpers:
        by_name.setdefault("*.py" if is_too_many else file.name, []).append(content_digest(file) or "")
    return {name: digests[0] if len(digests) == 1 else joint_digest(digests) for name, digests in by_name.items()}


def _public_path(text: Text) -> str:
    """Shorten a path to its name. A file that does not exist has no digest, so `./` marks it as a path."""
    if not text.file:
        return text.value
    return text.file.name if os.path.exists(text.file) else f"./{text.file.name}"
