from dataclasses import dataclass

from fedwitness.interceptor.actions import Action, Forward, Modify
from fedwitness.interceptor.taps import Chunk

from ..base import Attack, Context

_TLS_HANDSHAKE = 0x16


@dataclass(frozen=True)
class Replay(Attack):
    """Records the first reply on each of the victims' links, and answers every later request with it."""

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        state, flow = context.state, chunk.flow
        if chunk.offset == 0:
            link = flow.caller, flow.callee
            if chunk.data[0] == _TLS_HANDSHAKE:
                state[flow.number] = None
            else:
                state[flow.number] = link not in state, state.setdefault(link, bytearray())
        if not (reply := state.get(flow.number)):
            return Forward()
        is_first, tape = reply
        if is_first:
            tape += chunk.data
            return Forward()
        earlier = tape[chunk.offset : chunk.offset + len(chunk.data)]
        return Modify(bytes(earlier) + chunk.data[len(earlier) :])
