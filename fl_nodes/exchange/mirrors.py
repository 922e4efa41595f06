"""The way round a blocked link under `reroute`: the server asks a mirror, and the mirror asks the model's holder.

Nothing is copied in advance, so a round with no failed transfer costs nothing more.
"""

import errno
import heapq
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.records import ModelRecord
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import ticket
from fedwitness.ledger_gateway.client import GatewayClient

from ..defenses.reroute import declared_reroute
from ..nodes.task_view import TaskView
from ..weights import UnusableModel
from . import sealing
from .routes import Body, Exchange, Remote, file_body, save_checked

_SEALED = re.compile(r"/sealed/([0-9a-f]{64})")
# the digest, the size, the holder, and its address in hex
_MIRRORED = re.compile(r"/mirrored/([0-9a-f]{64})/([0-9]{1,10})/([^/]+)/((?:[0-9a-f]{2})+)")


@dataclass(frozen=True)
class MirrorFallback:
    line: GatewayClient
    exchange: Exchange
    view: TaskView

    def fetch(self, model: ModelRecord, address: str, into: Path) -> str | None:
        """On the server. Gives the mirror that brought the file, if one did."""
        me, roster, task = self.line.signer, self.view.roster, self.view.task
        if not (reroute := declared_reroute(task)):
            return None
        order = partial(ticket, f"{task.cohort_rule.seed}/mirrors/{model.node_id}", model.round_id)
        path = f"/mirrored/{model.sha256}/{model.size}/{model.node_id}/{address.encode().hex()}"
        for node_id in heapq.nsmallest(reroute.mirrors, roster.clients.keys() - {model.node_id}, key=order):
            with suppress(UnusableModel, Refusal):  # A refusal: it has not joined.
                mirror = Remote(node_id, roster.pinned_keys[node_id], self.view.address(self.line, node_id))
                pieces = self.exchange.download(me, mirror, path, model.size + sealing.OVERHEAD)
                save_checked(sealing.unsealed(pieces, me.key), model.sha256, into)
                return node_id
        return None

    def answer(self, own_file: Callable[[str], Path | None], path: str, caller: Identity) -> Body | None:
        """On a client: as the holder, to any other client, and as a mirror, to the server alone."""
        task, clients = self.view.task, self.view.roster.clients
        if not declared_reroute(task):
            return None
        if (asked := _SEALED.fullmatch(path)) and clients.get(caller.node_id) == caller.public_key:
            body = file_body(own_file(asked[1]))
            return body and (body[0] + sealing.OVERHEAD, sealing.sealed(body[1], task.public_key))
        if (asked := _MIRRORED.fullmatch(path)) and caller.public_key == task.public_key:
            sha256, size, holder_id, address = asked[1], int(asked[2]), asked[3], bytes.fromhex(asked[4])
            if holder_id in clients and size <= task.max_model_size:
                holder, size = (
                    Remote(holder_id, clients[holder_id], address.decode(errors="replace")),
                    size + sealing.OVERHEAD,
                )
                return size, _passed_on(self.exchange.download(self.line.signer, holder, f"/sealed/{sha256}", size))
        return None


def _passed_on(pieces: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from pieces
    except UnusableModel as error:
        # Hanging up tells the server at once to try another mirror.
        raise ConnectionAbortedError(errno.ECONNABORTED, str(error)) from None
