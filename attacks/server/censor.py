from dataclasses import dataclass
from typing import Literal

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Censor(Attack):
    """The server leaves out the victims' models, and calls them `absent` or `unreachable`.

    With `calls_witnesses`, it calls witnesses for an `unreachable` model, as if the link had failed.
    """

    reason: Literal["absent", "unreachable"] = "absent"
    calls_witnesses: bool = False

    def attack_exclusions(self, excluded: dict[str, str], context: NodeContext) -> dict[str, str]:
        return excluded | {victim: self.reason for victim in context.clients if victim in context.included}
