"""Runs the clients of one process: their traffic side by side, their training one at a time."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import Queue

from fedwitness.chaincode.records import GlobalModel
from fedwitness.ledger_gateway.client import GatewayClient

from ..exchange.transfers import Transfers
from ..weights import Weights
from .client import Assignment, Client, Draft
from .host import WorkerHost
from .steps import Abandoned, Step

# Downloads run at most this far ahead of training, since each holds a model in memory.
_READY_AHEAD = 4

# a cohort -> those of it that this process trains
Deal = Callable[[list[str]], list[Client]]


def run_clients(
    clients: Mapping[str, Client],
    lookout: GatewayClient,
    start: Callable[[], tuple[int, int]],
    deal: Deal,
    host: WorkerHost | None = None,
) -> GlobalModel:
    """Join, then take part in each round. Gives the final global model. `lookout` is the process's own line.

    `start` gives the first round that is wanted, and a block before its opening.
    """
    with closing(Transfers(next(iter(clients.values())).node.exchange.most_open)) as transfers:
        for _ in transfers.as_done(client.join for client in clients.values()):
            pass
        return _Worker(clients, lookout, transfers, deal, host or WorkerHost()).run(*start())


class _Worker:
    """Only training runs on the calling thread, so nothing that waits on the network can hold it up."""

    def __init__(
        self, clients: Mapping[str, Client], lookout: GatewayClient, transfers: Transfers, deal: Deal, host: WorkerHost
    ) -> None:
        self._host = host
        self._deal = deal
        self._lookout = lookout
        self._clients = clients
        self._transfers = transfers
        self._open_round = 0
        # Work, a failure on another thread, or the final model.
        self._inbox: Queue[Callable[[], None] | BaseException | GlobalModel] = Queue(_READY_AHEAD)

    def run(self, first_round: int, after_block: int) -> GlobalModel:
        self._in_background(partial(self._watch_rounds, first_round, after_block))
        while not isinstance(item := self._inbox.get(), GlobalModel):
            if isinstance(item, BaseException):
                raise item
            item()
        return item

    def _train(self, client: Client, assignment: Assignment) -> None:
        if assignment.opening.round_id != self._open_round:
            return
        try:
            with self._host.watch(Step("training", assignment.opening.round_id, client.node.node_id)):
                draft = client.train(assignment)
        except Abandoned as abandoned:
            client.node.hooks.together(None, assignment.opening, None)
            self._give_up(client, abandoned.step)
            return
        agreed = client.node.hooks.together(draft.update, assignment.opening, assignment.base)
        if agreed is None:
            self._publish(client, draft, lambda: draft.update)
            return
        resume = partial(self._inbox.put, partial(self._publish, client, draft, agreed.result))
        agreed.add_done_callback(lambda _: self._in_background(resume))

    def _publish(self, client: Client, draft: Draft, update: Callable[[], Weights]) -> None:
        round_id = draft.assignment.opening.round_id
        try:
            with self._host.watch(Step("storing the model", round_id, client.node.node_id)):
                fields = client.store(draft, update())
        except Abandoned as abandoned:
            self._give_up(client, abandoned.step)
            return
        self._transfers.start(partial(client.publish, fields, round_id)).add_done_callback(self._pass_on_failure)

    def _give_up(self, client: Client, step: Step) -> None:
        client.state_store.keep(step.round_id)  # The hooks before that step have run.
        self._host.gave_up(client.node.node_id, step)

    def _watch_rounds(self, first_round: int, block: int) -> None:
        # One long poll wakes the whole process, so idle clients cost nothing.
        anyone = next(iter(self._clients.values()))
        while True:
            opening, block = anyone.view.newest_global_model(self._lookout, block)
            if opening.round_id < first_round:
                continue
            self._open_round = opening.round_id
            anyone.node.open_round(opening.round_id)
            if opening.membership > anyone.view.roster.changes:
                anyone.view.refresh_roster(self._lookout)
            for node_id in opening.excluded.keys() & self._clients.keys():
                reason = opening.excluded[node_id]
                anyone.node.report("left-out", node_id=node_id, round_id=opening.round_id - 1, reason=reason)
            if not opening.cohort:
                self._inbox.put(opening)
                return
            self._in_background(partial(self._download, self._deal(opening.cohort), opening))

    def _download(self, drawn: list[Client], opening: GlobalModel) -> None:
        def is_open() -> bool:
            return opening.round_id == self._open_round

        def prepare(client: Client) -> tuple[Client, Assignment | None] | None:
            started = time.monotonic()
            assignment = client.prepare(opening.round_id, is_open)
            is_late = time.monotonic() - started > self._host.download_seconds and client.node.confirms_failure(started)
            return None if is_late else (client, assignment)

        jobs = (partial(prepare, client) for client in drawn if is_open())
        for client, assignment in filter(None, self._transfers.as_done(jobs)):
            if assignment:
                self._inbox.put(partial(self._train, client, assignment))
            else:
                client.node.hooks.together(None, opening, None)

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
