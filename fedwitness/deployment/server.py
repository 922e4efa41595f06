"""Runs `fedwitness serve server`: it waits for its clients, creates the task, and runs it."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from pydantic import TypeAdapter

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.data.sharing import Share
from fedwitness.fl_nodes.events import DataRead, Emit, Event
from fedwitness.fl_nodes.exchange.routes import Holder, only
from fedwitness.fl_nodes.exchange.store import ModelStore, remove_scratch_files, retention_of
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.randomness import generator
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..experiment.experiment import UnforkedExperiment
from ..experiment.nodes import build_server
from ..experiment.positive_class import positive_class_of
from ..experiment.recorder import Recorder
from ..experiment.terms import changed_terms
from ..runs.events import RunStarted
from ..runs.folder import RunFolder, replacing, write_json
from ..runs.journal import Journal
from ..scenarios.own_code import own_plug_ins
from ..scenarios.rule_checks import check_new_task
from ..scenarios.schema import Scenario
from ..scenarios.secure_checks import secure_terms
from .config import ServerConfig
from .connections import connect_to_gateway, exchange_of
from .logging import describe_protection, log_event
from .membership import LOOK_SECONDS, DeployedServer, Registry, first_members
from .owner import Owner
from .private_files import reading
from .status import Status, own_listener


def serve_server(config: ServerConfig, status: Status) -> None:
    started, home = time.monotonic(), config.home
    scenario = config.scenario(stored := _stored_task(home))
    if not stored:
        check_new_task(scenario)
    listener, owner = own_listener(config), Owner(config)
    owner.require_in_date()
    status.serve_health()
    status.log(f"it owns {owner.task_id}, with the fingerprint {owner.fingerprint}")
    notes: list[str] = []

    def note_data(event: Event) -> None:
        if isinstance(event, DataRead):
            notes.extend(event.notes)
            log_event(event, status, "")

    experiment = _ServerExperiment(scenario, home, note_data)
    terms = stored.secure if stored else secure_terms(scenario, experiment.rules)
    registry = Registry(owner, status, config.own_state / "served", terms)
    positive = positive_class_of(scenario, experiment.data)
    if positive is not None:
        status.log(f"the positive class is {positive}")
    exchange = exchange_of(config, owner.roots, scenario.server.fetch_timeout)
    exchange.server(listener, only(SERVER), {SERVER: Holder(owner.signer, registry.file_for, registry.answer)}).start()
    task = _task(config, stored, experiment, owner, registry, status)
    status.log(describe_protection(task))
    gateway = connect_to_gateway(config, owner.signer, owner.roots, status)
    remove_scratch_files(home.nodes, SERVER)
    with closing(Journal(home.journal)) as journal:
        recorder = Recorder(home, scenario, deployed=lambda: _task_records(server.view, gateway, finish.round_id))
        recorder.catch_up(journal.news())
        if notes:
            recorder.record(DataRead(notes=notes))
        turn = threading.Lock()

        def emit(event: Event) -> None:
            with turn:
                journal.write(event)
                for written in journal.news():
                    recorder.record(written)
                    log_event(written, status, task.metric)

        emit(RunStarted(data_sha256=experiment.data_sha256, ledger=gateway.gateway.ledger_id, positive_class=positive))
        state = StateFolder(home.memory, bool(own_plug_ins(scenario)), rounds_kept=0, emit=emit)
        store = ModelStore(home.nodes, SERVER, retention_of(task, home.nodes, [SERVER]))
        runtime = DeployedServer(owner, registry, gateway, status, scored=recorder.last_round)
        try:
            server = build_server(
                experiment, task, Node(gateway, exchange, config.address, store, emit, runtime), home.nodes, state
            )
        except Refusal as refusal:
            if refusal.reason != "conflict":
                raise
            raise BadSetting("address", f"it cannot change once the task has begun ({refusal})") from None
        registry.server = server
        status.set_state("training")
        finish = server.run(partial(experiment.learner.first_model, task.model))
        summary = recorder.write_summary("completed", time.monotonic() - started, verdict=None, anchor=None)
    for warning in summary["warnings"]:
        status.log(f"warning: {warning}")
    status.set_state(
        "finished", f"The final model is {store.path(finish.sha256)}. It waits for the clients to fetch it."
    )
    deadline = time.monotonic() + scenario.server.round_timeout
    while not registry.has_served(server.view.roster.clients) and time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS)


def _task_records(view: TaskView, gateway: GatewayClient, last_round: int) -> Iterator[records.Record]:
    """Yield the members' joins, and each round's global record and answers."""
    yield from view.joins(gateway)
    for round_id in range(view.first_round, last_round + 1):
        yield from (signed.record for signed in view.records_of(gateway, round_id).values())


class _ServerExperiment(UnforkedExperiment):
    """A deployed server's experiment: it shares out no data, and its noise comes from the operating system."""

    def __init__(self, scenario: Scenario, home: RunFolder, emit: Emit) -> None:
        self._home = home
        super().__init__(scenario, emit, home)

    def _share_out(self, root_size: int) -> tuple[dict[str, Share], Samples | None]:
        rows = generator(self.scenario.seed, 0, SERVER, "root").permutation(len(self.data.train))[:root_size]
        if len(rows) < root_size:
            raise BadSetting("server.aggregator", f"it needs {root_size} training samples of the server's own")
        return {}, self.data.train[rows] if root_size else None

    def _draw_secret(self) -> str:
        if not (self._home.secret.exists() or self._home.deployed_task.exists()):
            with replacing(self._home.secret) as draft:
                draft.write_text(secrets.token_hex(32) + "\n", encoding="ascii")
        with reading(self._home.secret) as file:
            return TypeAdapter(records.Digest).validate_python(file.read_text("ascii").strip())


def _stored_task(home: RunFolder) -> records.Task | None:
    with reading(home.deployed_task) as file:
        return records.Task.model_validate_json(file.read_bytes()) if file.exists() else None


def _task(
    config: ServerConfig,
    stored: records.Task | None,
    experiment: _ServerExperiment,
    owner: Owner,
    registry: Registry,
    status: Status,
) -> records.Task:
    """Return the task. It is stored before it is sent, so that a server that restarts sends the very same."""
    scenario = experiment.scenario
    while len(members := stored.members if stored else registry.waiting()) < scenario.clients.count and not stored:
        status.set_state(
            "awaiting clients", f"{len(members)} of {scenario.clients.count} have been admitted and have called."
        )
        time.sleep(LOOK_SECONDS)
    task = experiment.task(owner.task_id, owner.signer.identity.public_key, members)
    size = records.MAX_MEMBERS if config.samples_everyone else task.cohort_rule.size
    task = task.model_copy(
        update={"cohort_rule": task.cohort_rule.model_copy(update={"size": size}), "max_samples": config.max_samples}
    )
    if not stored:
        task = task.model_copy(update={"members": first_members(task)})
        write_json(config.home.deployed_task, task.model_dump())
        return task
    if changed := changed_terms(stored, task, scenario.server.weighting, experiment.learner.fits(stored.model)):
        term = "secure_aggregation" if "secure" in changed else changed[0]
        raise BadSetting("", f"the task has begun, and this would change its {term}. Undo the change.")
    return stored
