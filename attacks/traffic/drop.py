from dataclasses import dataclass

from fedwitness.interceptor.actions import Action, Drop, Reset
from fedwitness.interceptor.taps import Chunk

from ..base import Attack, Context


@dataclass(frozen=True)
class DropModels(Attack):
    """The victims' models never arrive.

    The receiver waits out its `fetch_timeout`. With `reset`, the connection breaks and it knows at once.
    """

    reset: bool = False

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        return Reset() if self.reset else Drop()
