"""`fedwitness serve server`: it gathers its clients, runs the task, and follows the owner's register."""

import secrets
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.data.sharing import Share
from fedwitness.fl_nodes.events import DataRead, Emit, Event
from fedwitness.fl_nodes.exchange.routes import Body, Holder
from fedwitness.fl_nodes.exchange.store import ModelStore, remove_scratch_files, retention_of
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.runtime import ServerRuntime
from fedwitness.fl_nodes.nodes.server import Server
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.randomness import generator
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..experiment.experiment import Experiment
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
from .config import ServerConfig
from .connections import connect_to_gateway, exchange_of
from .logging import log_event
from .owner import Owner
from .private_files import reading
from .runtime import Deployed
from .status import Status, own_listener

# What a client asks the server, and the answer: whether it is still wanted.
HERE, DONE = "/here", "/done"
REMOVED, WANTED, TOO_LATE = b"0", b"1", b"2"
_LOOK_SECONDS = 0.2


def serve_server(config: ServerConfig, status: Status) -> None:
    started, scenario, home = time.monotonic(), config.scenario(), config.home
    if not _task_file(home).exists():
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

    experiment, registry = (
        _ServerExperiment(scenario, home, note_data),
        _Registry(owner, status, config.own_state / "served"),
    )
    positive = positive_class_of(scenario, experiment.data)
    if positive is not None:
        status.log(f"the positive class is {positive}")
    exchange = exchange_of(config, owner.roots, scenario.server.fetch_timeout)
    exchange.server(
        listener, lambda _: (None, SERVER), {SERVER: Holder(owner.signer, registry.file_for, registry.answer)}
    ).start()
    task = _task(config, experiment, owner, registry, status)
    gateway = connect_to_gateway(config, owner.signer, owner.roots, status)
    remove_scratch_files(home.nodes, SERVER)
    with closing(Journal(home.journal)) as journal:
        recorder = Recorder(home, scenario, deployed=lambda: _model_records(server.view, gateway, finish.round_id))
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
        runtime = _DeployedServer(owner, registry, gateway, status, scored=recorder.last_round)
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
        recorder.write_summary("completed", time.monotonic() - started, verdict=None, anchor=None)
    status.set_state(
        "finished", f"The final model is {store.path(finish.sha256)}. It waits for the clients to fetch it."
    )
    deadline = time.monotonic() + scenario.server.round_timeout
    while not registry.has_served(server.view.roster.clients) and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)


def _model_records(view: TaskView, gateway: GatewayClient, last_round: int) -> Iterator[records.Record]:
    for round_id in range(view.first_round, last_round + 1):
        yield from (signed.record for signed in view.records_of(gateway, round_id).values())


class _ServerExperiment(Experiment):
    """A deployed server's experiment: it shares out no data, and its noise comes from the operating system."""

    will_fork = False

    def __init__(self, scenario: Scenario, home: RunFolder, emit: Emit) -> None:
        self._home = home
        super().__init__(scenario, emit, home)

    def _share_out(self, root_size: int) -> tuple[dict[str, Share], Samples | None]:
        rows = generator(self.scenario.seed, 0, SERVER, "root").permutation(len(self.data.train))[:root_size]
        if len(rows) < root_size:
            raise BadSetting("server.aggregator", f"it needs {root_size} training samples of the server's own")
        return {}, self.data.train[rows] if root_size else None

    def _draw_secret(self) -> str:
        if not (self._home.secret.exists() or _task_file(self._home).exists()):
            with replacing(self._home.secret) as draft:
                draft.write_text(secrets.token_hex(32) + "\n", encoding="ascii")
        with reading(self._home.secret) as file:
            return TypeAdapter(records.Digest).validate_python(file.read_text("ascii").strip())


class _Registry:
    """Answers clients' calls. One goes on the ledger only once it has called, or every round would wait in vain."""

    def __init__(self, owner: Owner, status: Status, served: Path) -> None:
        self._owner = owner
        self._status = status
        self._callers: dict[str, str] = {}
        self._served = served
        served.mkdir(exist_ok=True)
        self.server: Server | None = None

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        return self.server.file_for(sha256, caller) if self.server else None

    def answer(self, path: str, caller: Identity) -> Body | None:
        if path not in (HERE, DONE) or caller.unit != "client":
            return None
        if caller.node_id not in self._callers:
            self._status.log(f"{caller.node_id} has called")
        self._callers[caller.node_id] = caller.public_key
        return 1, self._reply(path, caller.node_id)

    def waiting(self, known: Collection[str] = ()) -> list[records.Member]:
        names = (name for name in records.in_node_order(list(self._callers)) if name not in known)
        return [records.Member(node_id=n, public_key=self._callers[n]) for n in names if not self._owner.is_removed(n)]

    def has_served(self, clients: Collection[str]) -> bool:
        return all((self._served / client).exists() or self._owner.is_removed(client) for client in clients)

    def _reply(self, path: str, client: str) -> Iterator[bytes]:
        is_late = self._status.state == "finished" and self.server and client not in self.server.view.roster.clients
        yield REMOVED if self._owner.is_removed(client) else TOO_LATE if is_late else WANTED
        if path == DONE:  # Only now, since the server ends when the last is done.
            (self._served / client).touch()


class _DeployedServer(Deployed, ServerRuntime):
    """Admits and removes clients between the rounds, as the owner's register says."""

    def __init__(self, owner: Owner, registry: _Registry, gateway: GatewayClient, status: Status, scored: int) -> None:
        self.scored = scored
        self._owner = owner
        self._registry = registry
        self._gateway = gateway
        self._status = status

    def is_worth_awaiting(self, client: str) -> bool:
        return not self._owner.is_removed(client)

    def before_closing(self, view: TaskView) -> None:
        """Write the changes of members. Only the server does, so they cannot race with each other or a close."""
        while True:
            for member in self._registry.waiting(view.roster.pinned_keys):
                self._change(view, "nodeAdmit", member.node_id, member=member.model_dump())
            for client in list(filter(self._owner.is_removed, view.roster.clients)):
                self._change(view, "nodeRemove", client, member_id=client)
            if len(view.roster.clients) >= view.task.min_clients:
                self._status.set_state("training")
                return
            self._status.set_state("awaiting clients", f"It has {len(view.roster.clients)} of {view.task.min_clients}.")
            time.sleep(_LOOK_SECONDS)

    def _change(self, view: TaskView, method: str, client: str, **fields: Any) -> None:
        self._gateway.submit(
            method, {"task_id": view.task_id, "node_id": SERVER, "sequence": view.roster.changes + 1} | fields
        )
        view.refresh_roster(self._gateway)
        self._status.log(f"{method} of {client}, from the next round on")


def _task_file(home: RunFolder) -> Path:
    return home.private / "task.json"


def _task(
    config: ServerConfig, experiment: _ServerExperiment, owner: Owner, registry: _Registry, status: Status
) -> records.Task:
    """Return the task. It is stored before it is sent, so that a server that restarts sends the very same."""
    file, count = _task_file(config.home), experiment.scenario.clients.count
    with reading(file):
        stored = records.Task.model_validate_json(file.read_bytes()) if file.exists() else None
    while not stored and len(registry.waiting()) < count:
        status.set_state(
            "awaiting clients", f"{len(registry.waiting())} of {count} have been admitted and have called."
        )
        time.sleep(_LOOK_SECONDS)
    task = experiment.task(
        owner.task_id, owner.signer.identity.public_key, stored.members if stored else registry.waiting()
    )
    size = records.MAX_MEMBERS if config.draws_everyone else task.cohort_rule.size
    task = task.model_copy(
        update={
            "cohort_rule": task.cohort_rule.model_copy(update={"size": size}),
            "max_samples": config.max_samples,
        }
    )
    if stored and (
        changed := changed_terms(
            stored, task, experiment.scenario.server.weighting, experiment.learner.fits(stored.model)
        )
    ):
        raise BadSetting("", f"the task has begun, and this would change its {changed[0]}. Undo the change.")
    if not stored:
        write_json(file, task.model_dump())
    return stored or task
