from dataclasses import dataclass

from fedwitness.interceptor.actions import Action, Drop
from fedwitness.interceptor.taps import Chunk

from ..base import Attack, Context


@dataclass(frozen=True)
class Eclipse(Attack):
    """Nothing that the victims send reaches the ledger. Each of their rounds lasts until `round_timeout`."""

    usual_links = "ledger"

    def attack_request(self, chunk: Chunk, context: Context) -> Action:
        return Drop()
