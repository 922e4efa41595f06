"""Runs one task on a deployed server: it waits for its clients, creates the task, and trains."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.events import DataRead, Emit, Event
from fedwitness.fl_nodes.exchange.store import ModelStore, remove_scratch_files, retention_of
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.server import Server
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..experiment.nodes import build_server
from ..experiment.positive_class import positive_class_of
from ..experiment.recorder import Recorder
from ..experiment.terms import changed_terms
from ..runs.events import RunStarted
from ..runs.folder import RunFolder, write_json
from ..runs.journal import Journal
from ..scenarios.own_code import own_plug_ins
from ..scenarios.rule_checks import build_rules
from ..scenarios.secure_checks import secure_terms
from ..tracking.tracker import Tracker, check_tracking
from .agreement import require_task_model
from .connections import exchange_of
from .logging import describe_protection, log_event
from .membership import LOOK_SECONDS, Registry, first_members
from .private_files import reading
from .server_experiment import ServerExperiment
from .server_role import ServerRole
from .succession import describe_start
from .survey_server import Agreed, agree_on_data, check_without_data, has_no_data, inherited_data
from .task_folder import reseeded
from .total_privacy import add_earlier_tasks
from .withdrawal import ServerUntilWithdrawal


class StartOutdated(Exception):
    """A silo has left or the owner has asked for another start, before the prepared task was on the ledger."""


def stored_task(home: RunFolder) -> records.Task | None:
    """Return the server's current task, if it has made it."""
    with reading(home.deployed_task) as file:
        return records.Task.model_validate_json(file.read_bytes()) if file.exists() else None


class ServerTask:
    """The server's current task. Creating one reads its data, or surveys the silos', and builds its model."""

    def __init__(self, role: ServerRole) -> None:
        self._role, self._status, self._started = role, role.status, time.monotonic()
        config, number = role.config, role.folder.number
        role.status.set_task(role.task_id)
        self._stored = stored = stored_task(config.home)
        self._start = start = role.succession.start_of(number, config.scenario(stored), stored)
        config = config.model_copy(update={"rounds": start.rounds}) if start.rounds else config
        self.scenario = reseeded(config.scenario(stored), number)
        check_tracking(self.scenario)
        self._tracker = Tracker(config.home, self.scenario, role.task_id, database_in=config.home.path)
        if start.follows:
            self._status.log(describe_start(start, self.scenario.rounds))
        self._notes: list[str] = []
        self._missing: list[str] = []
        self._parent = role.succession.source_of(start.parent) if start.parent else None
        self._terms = stored.secure if stored else secure_terms(self.scenario, build_rules(self.scenario))
        self._registry = Registry(role.owner, role.status, role.folder.served, self._terms)
        self._exchange = exchange_of(config, role.owner.roots, self.scenario.server.fetch_timeout)
        self._agreed = self._agree_on_data() if has_no_data(self.scenario) else None
        encoding = self._agreed.encoding if self._agreed else None
        self._experiment = ServerExperiment(self.scenario, config.home, self._note_data, self._parent, encoding)
        self._awaited: list[str] = []

    def run(self) -> None:
        """Create the task, unless it is there, and train to its end. Raises `StartOutdated`."""
        role, status, experiment, home = self._role, self._status, self._experiment, self._role.config.home
        if (positive := positive_class_of(self.scenario, experiment.data)) is not None:
            status.log(f"the positive class is {positive}")
        role.serve(self._registry, self._exchange)
        surveyed = self._agreed and self._agreed.members
        task = self._checked(self._stored) if self._stored else self._new_task(surveyed or self._await_members())
        status.log(describe_protection(task))
        gateway = role.gateway
        remove_scratch_files(home.nodes, SERVER)
        with self._recording(task, lambda: _task_records(server.view, gateway, finish.round_id)) as (recorder, emit):
            ledger = gateway.gateway.ledger_id
            emit(RunStarted(data_sha256=experiment.data_sha256 or None, ledger=ledger, positive_class=positive))
            if role.attacks:
                experiment.campaigns = role.attacks.campaigns(task, self.scenario.seed, status.log)
                recorder.more_warnings.append(role.attacks.warning)
            runtime = ServerUntilWithdrawal(role.owner, self._registry, gateway, status, scored=recorder.last_round)
            self._registry.server = server = self._server(task, runtime, emit)
            status.set_state("training")
            with runtime.watching(server.view, role.POLL_SECONDS):
                finish = server.run(partial(experiment.learner.first_model, task.model))
            role.copy_ledger()
            recorder.more_warnings += self._tracker.finish("completed")
            summary = recorder.write_summary("completed", time.monotonic() - self._started, verdict=None, anchor=None)
        add_earlier_tasks(summary, role.folder, home)
        role.folder.finished.touch()
        for warning in summary["warnings"]:
            status.log(f"warning: {warning}")
        if finish.reason == "withdrawal":
            status.log(f"{task.task_id} has ended after round {finish.round_id - 1}, since a silo has withdrawn")
            return
        self._awaited = list(server.view.roster.clients)
        final = server.node.store.path(finish.sha256)
        status.set_state("finished", f"The final model is {final}. It waits for the clients to fetch it.")

    def has_served_all(self) -> bool:
        """Whether each client that needs the final model has it."""
        return self._registry.has_served(self._awaited)

    def _note_data(self, event: Event) -> None:
        if isinstance(event, DataRead):
            self._notes.extend(event.notes)
            log_event(event, self._status, "")

    def _agree_on_data(self) -> Agreed:
        role, scenario = self._role, self.scenario
        check_without_data(scenario)
        if inherited := inherited_data(scenario, self._stored or (self._parent.task if self._parent else None)):
            return inherited
        role.serve(self._registry, self._exchange)
        return agree_on_data(scenario, role.task_id, self._await_members, role.gateway, self._registry, self._status)

    def _await_members(self, meanwhile: Callable[[], object] = lambda: None) -> list[records.Member]:
        """Wait for `clients.count` clients or, in a later task, for all that the last one still had."""
        # Before the first task, a silo may take as long as it likes to start.
        patience = self.scenario.server.round_timeout if self._start.follows else math.inf
        with self._status.awaiting("call", self._not_called, patience=patience):
            return self._await_calls(meanwhile)

    def _not_called(self) -> list[str]:
        if self._start.follows:
            return self._missing
        called, admitted = {member.node_id for member in self._registry.waiting()}, self._role.owner.members()
        clients = (name for name, member in admitted.items() if member.identity.unit == "client")
        return [name for name in clients if not (name in called or self._registry.is_gone(name))]

    def _await_calls(self, meanwhile: Callable[[], object]) -> list[records.Member]:
        role, registry, follows = self._role, self._registry, self._start.follows
        least = max(self.scenario.server.min_clients, self._terms.min_clients if self._terms else 1)
        while True:
            members, missing = registry.waiting(), []
            if follows:
                role.keep_up(follows.task_id)
                self._require_same_start()
                called, before = {member.node_id for member in members}, role.succession.view(follows.task_id).roster
                missing = [client for client in before.clients if not (client in called or registry.is_gone(client))]
                self._missing = missing
            wanted = max(least, len(members) + len(missing)) if follows else self.scenario.clients.count
            if len(members) >= wanted:
                return members
            whom = f" It waits for {', '.join(missing[:10])}." if missing else ""
            self._status.set_state(
                "awaiting clients", f"{len(members)} of {wanted} have been admitted and have called.{whom}"
            )
            meanwhile()
            time.sleep(LOOK_SECONDS)

    def _require_same_start(self) -> None:
        if self._role.succession.is_outdated(self._role.folder.number, self._start):
            raise StartOutdated

    def _declared(self, members: list[records.Member]) -> records.Task:
        """Return the task as today's config gives it."""
        role, config, start = self._role, self._role.config, self._start
        task = self._experiment.task(role.task_id, role.owner.signer.identity.public_key, members)
        size = records.MAX_MEMBERS if config.samples_everyone else task.cohort_rule.size
        terms = {"cohort_rule": task.cohort_rule.model_copy(update={"size": size}), "max_samples": config.max_samples}
        if self._parent and self._parent.task:
            require_task_model(self._experiment.learner, self._parent.task.model, self._status.log)
            terms["model"] = self._parent.task.model
        terms["survey"] = self._agreed.reference if self._agreed else None
        return task.model_copy(update=terms | {"follows": start.follows, "parent": start.parent})

    def _new_task(self, members: list[records.Member]) -> records.Task:
        """Make the task. It is stored before it is sent, so that a server that restarts sends the very same."""
        self._require_same_start()
        if self._agreed and any(self._registry.is_gone(member.node_id) for member in self._agreed.members or ()):
            raise StartOutdated  # Or its share of the scaling would go into the task.
        task, home, learner = self._declared(members), self._role.config.home, self._experiment.learner
        if (follows := task.follows) and follows.withdrawn and not task.parent:
            first = ModelStore(home.nodes, SERVER).save(learner.first_model(task.model))
            fresh = records.FreshStart(sha256=first.sha256, size=first.size, seed=learner.seed)
            follows = follows.model_copy(update={"fresh": fresh})
        task = task.model_copy(update={"members": first_members(task), "follows": follows})
        write_json(home.deployed_task, task.model_dump())
        return task

    def _checked(self, stored: records.Task) -> records.Task:
        fits = self._experiment.learner.fits(stored.model)
        if changed := changed_terms(stored, self._declared(stored.members), self.scenario.server.weighting, fits):
            term = "secure_aggregation" if "secure" in changed else changed[0]
            raise BadSetting("", f"the task has begun, and this would change its {term}. Undo the change.")
        return stored

    @contextmanager
    def _recording(
        self, task: records.Task, read_records: Callable[[], Iterator[records.Record]]
    ) -> Iterator[tuple[Recorder, Emit]]:
        """Yield the recorder of the task's results, and what passes an event to it, to the journal and to the log."""
        home, turn = self._role.config.home, threading.Lock()
        with closing(Journal(home.journal)) as journal:
            recorder = Recorder(home, self.scenario, deployed=read_records)
            recorder.catch_up(journal.news())
            if self._notes:
                recorder.record(DataRead(notes=self._notes))

            def emit(event: Event) -> None:
                with turn:
                    journal.write(event)
                    for written in journal.news():
                        recorder.record(written)
                        log_event(written, self._status, task.metric)

            with self._tracker:
                yield recorder, emit

    def _server(self, task: records.Task, runtime: ServerUntilWithdrawal, emit: Emit) -> Server:
        """Build the server, which puts the task on the ledger."""
        config, home = self._role.config, self._role.config.home
        state = StateFolder(home.memory, bool(own_plug_ins(self.scenario)), rounds_kept=0, emit=emit)
        store = ModelStore(home.nodes, SERVER, retention_of(task, home.nodes, [SERVER]))
        node = Node(self._role.gateway, self._exchange, config.address, store, emit, runtime)
        try:
            return build_server(self._experiment, task, node, home.nodes, state)
        except Refusal as refusal:
            if refusal.reason == "stale-membership":
                home.deployed_task.unlink()
                raise StartOutdated from None
            raise


def _task_records(view: TaskView, gateway: GatewayClient, last_round: int) -> Iterator[records.Record]:
    """Yield the members' joins, and each round's global record and answers."""
    yield from view.joins(gateway)
    for round_id in range(view.first_round, last_round + 1):
        yield from (signed.record for signed in view.records_of(gateway, round_id).values())
