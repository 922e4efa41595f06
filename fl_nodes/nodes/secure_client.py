"""The clients' side of a secure round: it follows the server's requests on the ledger, and sends the replies."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.client import GatewayClient, GatewayUnreachable

from ..algorithms.secure.client import Participant, Refused, reply_fields
from ..algorithms.secure.steps import last_step, result_of
from ..events import ClientWithdrew, GatewayLost, PhasePublished
from ..history import PhaseStep, Round, Signed
from .mask_memory import MaskMemory
from .node import Node
from .runtime import ClientRuntime
from .task_view import POLL_SECONDS, TaskView
from .trainer import Draft

Keys = Mapping[str, Signed[records.MaskKey]]


def figures_to_mask(draft: Draft) -> dict[str, Any]:
    """Return a draft's figures, with its loss even if that has diverged."""
    return draft.figures | {"training_loss": draft.training.score.loss}


@dataclass
class Masking:
    """One client's part in one round."""

    node: Node[ClientRuntime]
    view: TaskView
    participant: Participant
    memory: MaskMemory
    #: The fields of its `maskKey`.
    key: dict[str, Any]

    def reply(self, steps: Sequence[PhaseStep], keys: Keys) -> records.Reply | None:
        """Answer the last step. A client that returns None stays silent."""
        try:
            self._require_peers(steps[-1].request.record)
            return self.participant.reply(steps, keys)
        except Refused as refused:
            node_id, round_id = self.node.node_id, steps[-1].request.record.round_id
            self.node.emit(
                ClientWithdrew(node_id=node_id, round_id=round_id, reason=refused.reason, detail=str(refused))
            )
            return records.Withdraw(**reply_fields(node_id, steps[-1]), reason=refused.reason)

    def _require_peers(self, request: records.Request) -> None:
        """Ask about a roster's clients once more, since a key may have been replaced while this one trained."""
        keys, node = self.view.roster.pinned_keys, self.node
        for client in request.clients if isinstance(request, records.RosterRequest) else ():
            if client in keys and client != node.node_id and not node.runtime.accepts_peer(keys[client]):
                raise Refused("not-a-peer", f"the roster has {client}, whom its `peers` do not list")

    def send(self, reply: records.Reply) -> None:
        node = self.node
        try:
            self.memory.sync()  # Here, so that the clients of a process wait for the disk side by side.
        except FileNotFoundError:
            return  # It has gone on to a later round.
        node.emit(PhasePublished.of(reply))
        try:
            try:
                node.gateway.submit("roundPhase", reply)
            except Refusal as refusal:
                if refusal.reason != "wrong-base":
                    raise
                self.view.await_request(node.gateway, reply)  # Its own gateway may lag behind the process's.
                node.gateway.submit("roundPhase", reply)
        except GatewayUnreachable as error:
            node.emit(GatewayLost(node_id=node.node_id, round_id=reply.round_id, detail=str(error)))
        except Refusal as refusal:
            # A conflict is with the reply that it gave before it was restarted.
            if refusal.reason not in ("closed-round", "conflict"):
                raise


class RoundFollower:
    """Reads one round's requests for all the clients of a process, and has each answer the latest of its group.

    `in_background` starts the job of sending a reply.
    """

    def __init__(
        self,
        view: TaskView,
        gateway: GatewayClient,
        global_record: records.GlobalModel,
        in_background: Callable[[Callable[[], None]], object],
    ) -> None:
        self.round_id = global_record.round_id
        self._view = view
        self._gateway = gateway
        self._in_background = in_background
        self._round = Round(Signed(global_record, 0, ""), ())
        self._clients: list[Masking] = []
        self._answered: dict[str, int] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    def add(self, client: Masking) -> None:
        """Take in a client that has trained. After a restart, a request may be waiting for it."""
        with self._lock:
            self._clients.append(client)
            self._answer()

    def run(self) -> None:
        """Follow the round until every group has its result."""
        terms = self._view.task.secure
        assert terms
        found, block = self._view.phases(self._gateway, self.round_id, "request")
        while not self._is_closed:
            with self._lock:
                for request in found:
                    self._round.add(request)
                self._answer()
            if sum(result_of(steps) is not None for steps in self._round.steps.values()) == terms.groups:
                return
            found, block = self._view.new_phases(self._gateway, self.round_id, "request", block, POLL_SECONDS)

    def close(self) -> None:
        """Erase the clients' secrets for shares. Call it once the round has closed."""
        with self._lock:
            self._is_closed = True
            self._answer()

    def _answer(self) -> None:
        while self._is_closed and self._clients:
            self._clients.pop().memory.forget()
        for client in self._clients:
            node_id, steps = client.node.node_id, self._round.steps.get(client.participant.group)
            if not steps or result_of(steps) or self._answered.get(node_id) == len(steps):
                continue
            self._answered[node_id] = len(steps)
            if node_id in steps[-1].request.record.clients:
                self._read_what_it_rests_on(steps)
                if reply := client.reply(steps, self._round.keys):
                    self._in_background(partial(client.send, reply))

    def _read_what_it_rests_on(self, steps: Sequence[PhaseStep]) -> None:
        view, gateway, request = self._view, self._gateway, steps[-1].request.record
        if not self._round.keys.keys() >= set(steps[0].request.record.clients):
            for answer in view.records_of(gateway, self.round_id).values():
                self._round.add(answer)
        summed = last_step(steps, records.SumRequest)
        if isinstance(request, records.UnmaskRequest | records.RecoverRequest) and summed and not summed.replies:
            for reply in view.phases(gateway, self.round_id, "reply", request.group, summed.request.record.step)[0]:
                self._round.add(reply)
