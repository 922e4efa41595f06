from dataclasses import dataclass

from fedwitness.interceptor.actions import Action, Forward, Modify
from fedwitness.interceptor.taps import Chunk

from ..base import Attack, Context

_TLS_HANDSHAKE = 0x16


@dataclass(frozen=True)
class Replay(Attack):
    """Records the first reply on each of the victims' links, and answers every later request with it."""

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        link = chunk.flow.caller, chunk.flow.callee
        tape = context.state.setdefault(link, {"bytes": bytearray(), "replies": 0, "is_handshake": True})
        if chunk.offset == 0:
            tape["is_handshake"] = chunk.data[0] == _TLS_HANDSHAKE
            tape["replies"] += not tape["is_handshake"]
        if tape["is_handshake"]:
            return Forward()
        if tape["replies"] == 1:
            tape["bytes"] += chunk.data
            return Forward()
        earlier = tape["bytes"][chunk.offset : chunk.offset + len(chunk.data)]
        return Modify(bytes(earlier) + chunk.data[len(earlier) :])
