import hashlib
from dataclasses import dataclass

from fedwitness.interceptor.actions import Action, Forward
from fedwitness.interceptor.taps import Chunk

from ..base import Attack, Context
from .reading import Listener, as_model


@dataclass(frozen=True)
class Eavesdrop(Attack):
    """Puts the victims' models together from the traffic, and notes each one's digest. TLS leaves it nothing.

    Under secure aggregation an upload is a masked vector, which it notes as that and not as a model.
    """

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        body = Listener(context.state.setdefault("listener", {})).hear(chunk)
        if body and (arrays := as_model(body)):
            is_masked = list(arrays) == ["masked"] and arrays["masked"].dtype.kind == "i"
            context.note("read-masked" if is_masked else "recover", context.node_id, hashlib.sha256(body).hexdigest())
        return Forward()
