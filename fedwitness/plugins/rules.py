"""The plug-ins that a task declares on the ledger, and that the audit runs again."""

from typing import Any

from fedwitness.fl_nodes.defenses.registry import AGGREGATORS, DEFENSES
from fedwitness.fl_nodes.selection import SELECTORS

from ..settings.groups import PlugIn
from .files import public_name, source_digest
from .kind import Kind

AGGREGATOR = Kind("aggregator", AGGREGATORS, "fedwitness.aggregators")
DEFENSE = Kind("defence", DEFENSES, "fedwitness.defenses")
SELECTOR = Kind("selector", SELECTORS, "fedwitness.selectors")


def declaration(entry: PlugIn) -> dict[str, Any]:
    """The fields of a rule on the ledger."""
    return {
        "name": public_name(entry.name),
        "parameters": entry.parameters,
        "source_sha256": source_digest(entry.name),
    }
