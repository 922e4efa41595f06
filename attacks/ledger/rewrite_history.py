from dataclasses import dataclass
from typing import Any

from ..base import Attack, Context


@dataclass(frozen=True)
class RewriteHistory(Attack):
    """After the run, the embedded ledger's operator erases the victims' records, and signs the blocks anew.

    With `cut`, it erases all records of its rounds. Up to the last round, that cuts the history short, which only
    a checkpoint shows.
    """

    cut: bool = False

    def attack_history(self, records: list[dict[str, Any]], context: Context) -> list[dict[str, Any]]:
        victims = set(context.clients)
        return [] if self.cut else [record for record in records if record["node_id"] not in victims]
