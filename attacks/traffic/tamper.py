from dataclasses import dataclass

from fedwitness.interceptor.actions import Action, Forward, Modify
from fedwitness.interceptor.taps import Chunk

from ..base import MODEL_OFFSET, Attack, Context


@dataclass(frozen=True)
class Tamper(Attack):
    """One bit of each of the victims' models is flipped on its way."""

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        if not chunk.covers(MODEL_OFFSET):
            return Forward()
        data = bytearray(chunk.data)
        data[MODEL_OFFSET - chunk.offset] ^= 1
        return Modify(bytes(data))
