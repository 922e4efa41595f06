"""The runtimes of simulated nodes. A failure counts only once it is clear that this machine was not its cause."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass

from fedwitness.chaincode.records import GlobalModel
from fedwitness.fl_nodes.events import AttackActed, Emit
from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, Runtime, ServerRuntime
from fedwitness.fl_nodes.nodes.steps import Step
from fedwitness.fl_nodes.nodes.task_view import TaskView

from ..runs.events import StepAbandoned
from ..runs.folder import RunFolder
from ..runs.locks import wait_while_paused
from ..runs.results import read_metrics
from .heartbeats import Heartbeats, wait_until
from .interception import Interception
from .rendezvous import Rendezvous
from .watchdog import Watchdog

_RECHECK_SECONDS = 0.2


@dataclass(frozen=True)
class Supervisor:
    """What a run's processes share, off the network."""

    heartbeats: Heartbeats
    watchdog: Watchdog
    rendezvous: Rendezvous
    round_timeout: float
    #: Whether an attack can make a client fall silent.
    expects_silence: bool = False


class _Supervised(Runtime):
    def __init__(self, supervisor: Supervisor) -> None:
        self._heartbeats, self._watchdog = supervisor.heartbeats, supervisor.watchdog
        self._rendezvous, self._timeout = supervisor.rendezvous, supervisor.round_timeout

    def watch(self, step: Step) -> AbstractContextManager[None]:
        return self._watchdog.watch(step)

    def should_retry(self, reason: str, started: float, has_time: bool) -> bool:
        """No simulated node is ever away, so only a timeout that a standstill caused is worth another try."""
        if reason == "fetch-timeout":
            return not self.is_timeout_final(started)
        self._heartbeats.await_all()
        return False

    def is_timeout_final(self, started: float) -> bool:
        self._heartbeats.await_all()
        self._watchdog.require_free_network()
        return not self._heartbeats.stalled_since(started)


class SupervisedServer(_Supervised, ServerRuntime):
    def __init__(self, supervisor: Supervisor, folder: RunFolder, interception: Interception) -> None:
        super().__init__(supervisor)
        self.scored = max(read_metrics(folder), default=0)
        self._folder = folder
        self._interception = interception
        self._round_id = 0
        if supervisor.expects_silence:
            self.recheck_seconds = _RECHECK_SECONDS

    def clients_last_busy(self) -> float:
        return self._watchdog.clients_last_busy()

    def has_seen_all_join(self) -> bool:
        self._await(self._rendezvous.are_workers_ready)
        return self._rendezvous.are_workers_ready()

    def is_worth_awaiting(self, client: str) -> bool:
        return not self._rendezvous.has_given_up(client, self._round_id)

    def before_opening(self, round_id: int, sha256: str) -> None:
        self._open(round_id, sha256, 0)

    def reopened(self, global_record: GlobalModel, block: int, answered: Collection[str]) -> None:
        """Play all of the round again, so that every attack sees and remembers what it would have."""
        wait_until(self._rendezvous.are_workers_ready)
        self._open(round_id := global_record.round_id, global_record.sha256, block - 1)
        stuck = [step.node_id for step in self._watchdog.abandoned if step.round_id == round_id]
        self._await(lambda: self._rendezvous.have_answered([*answered, *stuck], round_id))

    def before_closing(self, view: TaskView) -> None:
        wait_while_paused(self._folder)

    def _open(self, round_id: int, sha256: str, after_block: int) -> None:
        self._round_id = round_id
        self._interception.open_round(round_id, sha256)
        self._rendezvous.start_at(round_id, after_block)

    def _await(self, condition: Callable[[], bool]) -> None:
        """Wait for that, or until no client's code has run for a round's time."""
        started = time.monotonic()
        wait_until(lambda: condition() or time.monotonic() > max(started, self.clients_last_busy()) + self._timeout)


class SupervisedClients(_Supervised, ClientRuntime):
    def __init__(self, supervisor: Supervisor, emit: Emit, shares_reads: bool) -> None:
        super().__init__(supervisor)
        self.shares_reads = shares_reads
        self.download_seconds = supervisor.round_timeout
        self._emit = emit

    def before_answering(self, client: str, round_id: int) -> None:
        self._rendezvous.answer(client, round_id)

    def gave_up(self, client: str, step: Step) -> None:
        assert step.attack is not None  # Any other step that hangs ends the run.
        round_id, detail = step.round_id, f"{step.hook} did not return"
        self._emit(AttackActed(attack=step.attack, action="delay", detail=detail, round_id=round_id, node_id=client))
        self._emit(StepAbandoned(what=step.what, round_id=round_id, node_id=client))
        self.fell_silent(client, round_id)

    def fell_silent(self, client: str, round_id: int) -> None:
        self._rendezvous.give_up(client, round_id)
