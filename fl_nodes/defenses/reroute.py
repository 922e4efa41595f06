"""Fetches round a blocked link: the server asks a mirror, and the mirror asks the model's holder.

Nothing is copied in advance, so a round with no failed transfer costs nothing more.
"""

import heapq
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from pydantic import Field

from fedwitness.chaincode.roster import ticket

from ..round_rules import largest_file
from ..weights import UnusableModel
from . import sealing
from .base import CannotRun, Defense
from .contexts import Body, FetchContext, ServeContext, TaskSize

# the digest, the size, the holder, and its address in hex
_MIRRORED = re.compile(r"/mirrored/([0-9a-f]{64})/([0-9]{1,10})/([^/]+)/((?:[0-9a-f]{2})+)")


@dataclass(frozen=True)
class Reroute(Defense):
    """A model that is on the ledger but does not arrive is fetched through up to `mirrors` other clients.

    It travels encrypted to the server, and is checked against its signed digest.
    """

    mirrors: Annotated[int, Field(ge=1, le=100)] = 3

    def check_task(self, size: TaskSize) -> None:
        if size.clients < 2:
            raise CannotRun("it needs a second client to go through")

    def on_fetch_failed(self, context: FetchContext) -> str | None:
        order = partial(ticket, f"{context.task.cohort_rule.seed}/mirrors/{context.holder}", context.round_id)
        path = f"/mirrored/{context.sha256}/{context.size}/{context.holder}/{context.holder_address.encode().hex()}"
        for mirror in heapq.nsmallest(self.mirrors, set(context.members) - {context.holder}, key=order):
            with suppress(UnusableModel):
                pieces = context.download(mirror, path, context.size + sealing.OVERHEAD)
                context.save(sealing.unsealed(pieces, context.key))
                return mirror
        return None

    def on_peer_request(self, path: str, context: ServeContext) -> Body | None:
        """Answer any other client as the holder, and the server alone as a mirror."""
        task = context.task
        if context.caller != task.node_id:
            return sealing.serve(path, context)
        if (asked := _MIRRORED.fullmatch(path)) and int(asked[2]) <= largest_file(task):
            size, address = int(asked[2]) + sealing.OVERHEAD, bytes.fromhex(asked[4]).decode(errors="replace")
            return size, context.download(asked[3], sealing.path_of(asked[1]), size, address)
        return None
