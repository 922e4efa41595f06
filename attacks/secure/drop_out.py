from dataclasses import dataclass
from typing import Any, Literal

from ..base import Attack, PhaseContext


@dataclass(frozen=True)
class DropOut(Attack):
    """A client falls silent in a secure round: it sends neither the message `at` nor any later one.

    It is asked for `shares` only if another client has not opened.
    """

    at: Literal["key", "masked", "confirm", "open", "shares"] = "masked"

    def attack_phase_reply(self, reply: dict[str, Any], context: PhaseContext) -> dict[str, Any] | None:
        return None if reply["phase"] == self.at else reply
