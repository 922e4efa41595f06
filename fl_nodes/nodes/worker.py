"""Runs the clients of one process: their traffic side by side, their training one at a time."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import Queue
from typing import Any

from fedwitness.chaincode.records import GlobalModel, ScoreRequest, WitnessCall
from fedwitness.ledger_gateway.client import GatewayClient

from ..events import AdmissionNoticed, ExclusionNoticed
from ..exchange.transfers import Transfers
from ..history import Signed
from .client import Client
from .secure_client import RoundFollower
from .steps import Abandoned, Step
from .task_view import ForgedRecord
from .trainer import Assignment, Draft
from .witnessing import report

# Downloads run at most this far ahead of training, so that they do not hold up the first of it.
_READY_AHEAD = 4

# a cohort -> those of it that this process trains
Assign = Callable[[list[str]], list[Client]]


def run_clients(
    clients: Mapping[str, Client], gateway: GatewayClient, start: Callable[[], tuple[int, int]], assign: Assign
) -> GlobalModel:
    """Join, then take part in each round. Returns the final global record.

    `gateway` is the process's own connection. `start` gives the first round that is wanted, and a block before it.
    """
    with closing(Transfers(next(iter(clients.values())).node.exchange.most_open)) as transfers:
        for _ in transfers.as_done(client.join for client in clients.values()):
            pass
        return _Worker(clients, gateway, transfers, assign).run(*start())


class _Worker:
    """Trains on the calling thread, and does all that waits on the network on others."""

    def __init__(
        self, clients: Mapping[str, Client], gateway: GatewayClient, transfers: Transfers, assign: Assign
    ) -> None:
        self._assign = assign
        self._gateway = gateway
        self._clients = clients
        self._transfers = transfers
        self._open_round = self._newest_round = 0
        self._follower: RoundFollower | None = None
        # Work, a failure on another thread, or the final model.
        self._inbox: Queue[Callable[[], None] | BaseException | GlobalModel] = Queue(_READY_AHEAD)

    def run(self, first_round: int, after_block: int) -> GlobalModel:
        self._in_background(partial(self._watch_rounds, first_round, after_block))
        while not isinstance(item := self._inbox.get(), GlobalModel):
            if isinstance(item, BaseException):
                raise item
            item()
            del item  # It may hold a model.
        return item

    def _train(self, client: Client, assignment: Assignment) -> None:
        if assignment.round_id != self._open_round:
            return
        try:
            with client.node.runtime.watch(Step("training", assignment.round_id, client.node.node_id)):
                draft = client.train(assignment)
        except Abandoned as abandoned:
            client.sit_out(assignment.global_record)
            self._give_up(client, abandoned.step)
            return
        if isinstance(draft, Draft):
            self._publish(client, assignment.round_id, lambda: draft)
            return
        resume = partial(self._inbox.put, partial(self._publish, client, assignment.round_id, draft.result))
        draft.add_done_callback(lambda _: self._in_background(resume))

    def _publish(self, client: Client, round_id: int, draft: Callable[[], Draft]) -> None:
        try:
            with client.node.runtime.watch(Step("storing the model", round_id, client.node.node_id)):
                fields = self._offer(client, draft()) if client.view.task.secure else client.store(draft())
        except Abandoned as abandoned:
            self._give_up(client, abandoned.step)
            return
        if fields is not None:
            self._send(partial(client.publish, fields, round_id))

    def _offer(self, client: Client, draft: Draft) -> dict[str, Any] | None:
        if not (masking := client.offer(draft)):
            return None
        if (follower := self._follower) and follower.round_id == draft.assignment.round_id:
            follower.add(masking)
        else:
            masking.memory.forget()
        return masking.key

    def _send(self, job: Callable[[], None]) -> None:
        self._transfers.start(job).add_done_callback(self._pass_on_failure)

    def _give_up(self, client: Client, step: Step) -> None:
        client.state.keep(step.round_id)  # The plug-ins before that step have run.
        client.node.runtime.gave_up(client.node.node_id, step)

    def _watch_rounds(self, first_round: int, block: int) -> None:
        # One long poll wakes the whole process, so idle clients cost nothing.
        view, newest = next(iter(self._clients.values())).view, 0
        # A call for witnesses goes by its holder, and the request for scores by the server.
        heard_of: set[str] = set()
        while True:
            signed, calls, block = view.await_server_records(self._gateway, block)
            # A dishonest gateway could show a round or a call again, or a round past the last.
            if signed and signed.record.round_id > newest:
                newest = self._newest_round = signed.record.round_id
                heard_of.clear()
                if newest >= first_round:
                    self._open(signed)
                    if not signed.record.cohort:
                        self._inbox.put(signed.record)
                        return
            for call in calls:
                subject = call.record.holder if isinstance(call.record, WitnessCall) else call.record.node_id
                if call.record.round_id == newest and subject not in heard_of:
                    heard_of.add(subject)
                    (self._witness if isinstance(call.record, WitnessCall) else self._score)(call)

    def _score(self, signed: Signed[Any]) -> None:
        request: ScoreRequest = signed.record

        def prepare(client: Client) -> None:
            scorer = client.scorer
            if scorer and (job := scorer.prepare(signed, lambda: request.round_id == self._newest_round)):
                self._inbox.put(lambda: self._send(partial(scorer.send, job())))

        for client in filter(None, map(self._clients.get, request.silos)):
            self._in_background(partial(prepare, client))

    def _witness(self, signed: Signed[Any]) -> None:
        for witness in filter(None, map(self._clients.get, signed.record.witnesses)):
            self._send(partial(report, witness.node, signed, witness.examine))

    def _open(self, signed: Signed[GlobalModel]) -> None:
        anyone, global_record = next(iter(self._clients.values())), signed.record
        if global_record.cohort and global_record.round_id > anyone.view.task.rounds:
            raise ForgedRecord(f"round {global_record.round_id} is past the task's last")
        if anyone.view.task.secure and not self._open_round:
            for own in self._clients.values():
                own.forget_secrets(global_record.round_id)
        self._open_round = global_record.round_id
        if self._follower:
            self._follower.close()
        anyone.node.open_round(global_record.round_id)
        if global_record.membership > anyone.view.roster.changes:
            known = len(anyone.view.roster.pinned_keys)
            anyone.view.refresh_roster(self._gateway)
            for name, key in list(anyone.view.roster.pinned_keys.items())[known:]:
                anyone.node.emit(AdmissionNoticed(node_id=name, round_id=global_record.round_id, public_key=key))
        for client in global_record.excluded.keys() & self._clients.keys():
            reason = global_record.excluded[client]
            anyone.node.emit(ExclusionNoticed(node_id=client, round_id=global_record.round_id - 1, reason=reason))
        if not global_record.cohort:
            return
        if (drawn := self._assign(global_record.cohort)) and anyone.view.task.secure:
            self._follower = RoundFollower(anyone.view, self._gateway, global_record, self._send)
            self._in_background(self._follower.run)
        self._in_background(partial(self._download, drawn, signed))

    def _download(self, drawn: list[Client], signed: Signed[GlobalModel]) -> None:
        global_record = signed.record

        def is_open() -> bool:
            return global_record.round_id == self._open_round

        def prepare(client: Client) -> tuple[Client, Assignment | None] | None:
            started, runtime = time.monotonic(), client.node.runtime
            # Another gateway may not have the round yet.
            is_shared = runtime.shares_reads and client.node.gateway.gateway == self._gateway.gateway
            assignment = client.prepare(global_record.round_id, is_open, signed if is_shared else None)
            is_late = time.monotonic() - started > runtime.download_seconds and runtime.is_timeout_final(started)
            return None if is_late else (client, assignment)

        jobs = (partial(prepare, client) for client in drawn if is_open())
        for client, assignment in filter(None, self._transfers.as_done(jobs)):
            if assignment:
                self._inbox.put(partial(self._train, client, assignment))
            else:
                client.sit_out(global_record)

    def _in_background(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                job()
            except Exception as error:
                self._inbox.put(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _pass_on_failure(self, done: Future[None]) -> None:
        # On a thread of its own, as this may be called by the very thread that empties the inbox.
        if not done.cancelled() and done.exception():
            self._in_background(done.result)
