import hashlib
from dataclasses import dataclass

from fedwitness.interceptor.actions import Action, Forward
from fedwitness.interceptor.taps import Chunk

from ..base import Attack, Context
from .reading import Listener, as_model


@dataclass(frozen=True)
class Eavesdrop(Attack):
    """Puts the victims' models together from the traffic, and notes each one's digest. TLS leaves it nothing."""

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        body = Listener(context.state.setdefault("listener", {})).hear(chunk)
        if body and as_model(body):
            context.note("recover", context.node_id, hashlib.sha256(body).hexdigest())
        return Forward()
