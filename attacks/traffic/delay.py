from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwitness.interceptor.actions import Action, Delay, Forward
from fedwitness.interceptor.taps import Chunk

from ..base import MODEL_OFFSET, Attack, Context


@dataclass(frozen=True)
class DelayModels(Attack):
    """Each of the victims' models is held up once, for `seconds`. Past `fetch_timeout`, that loses it."""

    seconds: Annotated[float, Field(gt=0, le=86_400)] = 1.0

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        return Delay(self.seconds) if chunk.covers(MODEL_OFFSET) else Forward()
