"""The supervisor's side of the server and of a worker: when to wait on, and when a node may be blamed."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from fedwitness.chaincode.records import GlobalModel
from fedwitness.fl_nodes.nodes.hooks import Report
from fedwitness.fl_nodes.nodes.host import Host, WorkerHost
from fedwitness.fl_nodes.nodes.steps import Step
from fedwitness.fl_nodes.nodes.task_view import TaskView

from ..runs.folder import RunFolder
from ..runs.locks import while_paused
from ..runs.results import read_metrics
from .heartbeats import wait_until
from .interception import Interception
from .rendezvous import Rendezvous
from .watchdog import Watchdog


class SupervisedServer(Host):
    def __init__(
        self, folder: RunFolder, interception: Interception, rendezvous: Rendezvous, watchdog: Watchdog, timeout: float
    ) -> None:
        self.scored = max(read_metrics(folder), default=0)
        self._folder = folder
        self._interception = interception
        self._rendezvous = rendezvous
        self._watchdog = watchdog
        self._timeout = timeout
        self._round_id = 0

    def watch(self, step: Step) -> AbstractContextManager[None]:
        return self._watchdog.watch(step)

    def clients_last_busy(self) -> float:
        return self._watchdog.clients_last_busy()

    def has_seen_all_join(self) -> bool:
        self._await(self._rendezvous.are_workers_ready)
        return self._rendezvous.are_workers_ready()

    def is_worth_awaiting(self, client: str) -> bool:
        return not self._rendezvous.has_given_up(client, self._round_id)

    def opening(self, round_id: int, sha256: str) -> None:
        self._open(round_id, sha256, 0)

    def reopened(self, opening: GlobalModel, block: int, answered: Collection[str]) -> None:
        """All of the round is played again, so that every attack sees and remembers what it would have."""
        wait_until(self._rendezvous.are_workers_ready)
        self._open(opening.round_id, opening.sha256, block - 1)
        stuck = [step.node_id for step in self._watchdog.abandoned if step.round_id == opening.round_id]
        self._await(lambda: self._rendezvous.have_answered([*answered, *stuck], opening.round_id))

    def before_closing(self, view: TaskView) -> None:
        while_paused(self._folder)

    def _open(self, round_id: int, sha256: str, after_block: int) -> None:
        self._round_id = round_id
        self._interception.open_round(round_id, sha256)
        self._rendezvous.start_at(round_id, after_block)

    def _await(self, condition: Callable[[], bool]) -> None:
        """Wait for that, or until no client's code has run for a round's time."""
        started = time.monotonic()
        wait_until(lambda: condition() or time.monotonic() > max(started, self.clients_last_busy()) + self._timeout)


class SupervisedWorker(WorkerHost):
    def __init__(self, rendezvous: Rendezvous, watchdog: Watchdog, timeout: float, report: Report) -> None:
        self.download_seconds = timeout
        self._rendezvous = rendezvous
        self._watchdog = watchdog
        self._report = report

    def watch(self, step: Step) -> AbstractContextManager[None]:
        return self._watchdog.watch(step)

    def gave_up(self, client: str, step: Step) -> None:
        about = {"round_id": step.round_id, "node_id": client}
        self._report("act", attack=step.attack, action="delay", detail=f"{step.hook} did not return", **about)
        self._report("abandoned", what=step.what, **about)
        self._rendezvous.give_up(client, step.round_id)
