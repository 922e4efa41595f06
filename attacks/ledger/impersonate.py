from dataclasses import dataclass
from typing import Any

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Impersonate(Attack):
    """A client signs its record in the name of `victim`: by default client-0, or for client-0 itself client-1."""

    works_on_sums = True
    victim: str | None = None

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        return fields | {"node_id": self.victim or ("client-1" if context.node_id == "client-0" else "client-0")}
