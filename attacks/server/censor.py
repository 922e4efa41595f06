from dataclasses import dataclass
from typing import Literal

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Censor(Attack):
    """The server leaves out the victims' models, and calls them `absent` or `unreachable`."""

    reason: Literal["absent", "unreachable"] = "absent"

    def attack_exclusions(self, excluded: dict[str, str], context: NodeContext) -> dict[str, str]:
        return excluded | {victim: self.reason for victim in context.clients if victim in context.included}
