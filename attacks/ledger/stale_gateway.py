from dataclasses import dataclass
from typing import Any, Literal

from ..base import Attack, Context


@dataclass(frozen=True)
class StaleGateway(Attack):
    """The gateway answers from an old state: the victims do not see their round open.

    With `hides: answers`, it is the server that does not see the victims' answers. Either way the round lasts
    until `round_timeout`.
    """

    hides: Literal["rounds", "answers"] = "rounds"

    def attack_showing(self, record: dict[str, Any], context: Context) -> bool:
        return (record.get("role") == "global") != (self.hides == "rounds")
