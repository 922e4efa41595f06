"""The base class of the attacks that choose their own victims."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwitness.chaincode.records import in_node_order
from fedwitness.interceptor.actions import Action, Drop, Forward, Reset
from fedwitness.interceptor.taps import Chunk

from ..base import Attack, Context


@dataclass(frozen=True)
class TargetedDrop(Attack):
    """The base of attacks that choose their victims as they go, and drop their models."""

    count: Annotated[int, Field(ge=0)] = 5
    reset: bool = False

    def pick(self, victims: Iterable[str], context: Context) -> None:
        context.state["victims"] = set(victims)
        for victim in in_node_order(context.state["victims"]):
            context.note("pick", victim)

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        victims = context.state.get("victims", ())
        if chunk.flow.caller in victims or chunk.flow.callee in victims:
            return Reset() if self.reset else Drop()
        return Forward()
