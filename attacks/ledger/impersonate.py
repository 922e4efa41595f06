from dataclasses import dataclass
from typing import Any

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Impersonate(Attack):
    """A client signs its record in the name of `victim`: by default the first other member, or else the server."""

    works_on_sums = True
    victim: str | None = None

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        others = (member for member in context.members if member != context.node_id)
        return fields | {"node_id": self.victim or next(others, "server")}
