"""`fedwitness serve client`: it trains its own operator's model on its own data, when the ledger asks."""

import inspect
import secrets
import shutil
import time
from contextlib import suppress
from functools import partial
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.exchange.routes import Exchange, Remote
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest, remove_scratch_files, retention_of
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.hooks import Hooks, unheard
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.nodes.worker import run_clients
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting, RunFailed
from ..experiment.data import load_data, share_data
from ..experiment.learner import Learner
from ..experiment.training import objective_of
from ..plugins.experiments import MODEL
from ..plugins.rules import DEFENSE, declaration
from ..scenarios.own_code import own_plug_ins
from ..scenarios.schema import Scenario
from .application import Application
from .config import ClientConfig
from .encoding import as_the_task_reads_it
from .enrolment import Admission
from .links import exchange_of, line_to_gateway
from .logging import tell
from .server import DONE, HERE, REMOVED, TOO_LATE
from .status import Status, own_listener

FINAL_MODEL = "final.safetensors"
_CALL_SECONDS = 0.5
_FINAL_FETCH_SECONDS = 60.0


def serve_client(config: ClientConfig, status: Status) -> None:
    scenario = config.scenario()
    defenses = _own_defenses(scenario)
    data = load_data(scenario.data, unheard, objective_of(scenario).targets)
    _log_notes(data, status)
    _check_model(scenario, data, status)
    listener, application = own_listener(config), Application(config)
    status.answer_checks()
    signer, admission = application.await_admission(status)
    exchange = exchange_of(config, admission.roots, config.fetch_timeout)
    line = line_to_gateway(config, signer, admission.roots, status)
    call = partial(_call_server, exchange, signer, admission)
    try:
        while not _is_on_the_ledger(line, admission):
            if (answer := call(HERE)) == REMOVED:
                raise Refusal("not-a-member", "the server says so")
            if answer == TOO_LATE:
                raise Refusal("finished", "the task ended before this client called")
            status.now("awaiting the task", "" if answer else f"The server at {admission.server_address} is away.")
            time.sleep(_CALL_SECONDS)
        client = _client(config, scenario, data, defenses, line, exchange, admission, status)
        exchange.server(listener, lambda _: (None, config.name), {config.name: client.holder}).start()
        final = run_clients(
            {config.name: client},
            line,
            partial(_start, client, status),
            lambda cohort: [client] if config.name in cohort else [],
        )
        _fetch_final(client, final, config)
    except Refusal as refusal:
        if refusal.reason == "conflict":
            problem = "its address and its number of samples cannot change once it has joined. Undo that"
            raise BadSetting("", f"{problem}, or ask to be admitted under a new name.") from None
        if refusal.reason == "too-many-samples":
            raise BadSetting("data", f"{refusal}. Set data.samples_per_client.") from None
        if refusal.reason not in ("not-a-member", "finished"):
            raise
        call(DONE)
        status.now("removed" if refusal.reason == "not-a-member" else "finished", f"It takes no more part: {refusal}.")
        return
    call(DONE)
    status.now("finished", f"The final model is {config.home.path / FINAL_MODEL}.")


def _log_notes(data: DataSet, status: Status) -> None:
    for note in data.notes:
        status.log(f"data: {note}")


def _check_model(scenario: Scenario, data: DataSet, status: Status) -> None:
    """Try the model now, as a broken one must show before the task counts on this client."""
    try:
        Learner(scenario, data, will_fork=False)
    except BadSetting as error:
        # The task may have features or classes that this silo's file lacks, and a model of fixed size fits those.
        told = inspect.signature(MODEL.find(scenario.model.name)).parameters.keys()
        if not data.meaning or {"input_shape", "classes"} <= told:
            raise
        status.log(f"the model fails on this silo's own columns, and will be tried on the task's: {error.problem}")


def _own_defenses(scenario: Scenario) -> list[Defense]:
    defenses: list[Defense] = [DEFENSE.build(entry, Defense) for entry in scenario.defenses]
    for n, defense in enumerate(defenses):
        if not has_step(defense, "on_client"):
            raise BadSetting(f"defenses.{n}", "it has no step on a client. It belongs in the server's config.")
    return defenses


def _call_server(exchange: Exchange, signer: Signer, admission: Admission, path: str) -> bytes | None:
    with suppress(UnusableModel):
        return b"".join(
            exchange.download(signer, Remote(SERVER, admission.server_key, admission.server_address), path, 1)
        )
    return None


def _is_on_the_ledger(line: GatewayClient, admission: Admission) -> bool:
    try:
        line.call("nodeGet", task_id=admission.task_id, node_id=SERVER)
    except Refusal as refusal:
        if refusal.reason not in ("no-task", "not-a-member"):
            raise
        return False
    return True


def _client(
    config: ClientConfig,
    scenario: Scenario,
    data: DataSet,
    defenses: list[Defense],
    line: GatewayClient,
    exchange: Exchange,
    admission: Admission,
    status: Status,
) -> Client:
    view, home, name = TaskView(line, admission.task_id, admission.server_key), config.home, config.name
    task, number = view.task, config.share.number if config.share else 0
    _require_declared_defenses(task, scenario)
    share = share_data(scenario, data)[number] if config.share or scenario.data.samples_per_client else None
    data = as_the_task_reads_it(data, task.model)
    _log_notes(data, status)
    learner = Learner(scenario, data, will_fork=False)
    if [tensor.layout for tensor in learner.spec.tensors] != [tensor.layout for tensor in task.model.tensors]:
        own = learner.spec.name
        raise BadSetting("model", f"{own} does not have the tensors of the task's model, {task.model.name!r}")
    samples: tuple[Samples, Samples] = (
        (data.train[share.train], data.test[share.test]) if share else (data.train, data.test)
    )

    def report(kind: str, /, **details: Any) -> None:
        tell({"kind": kind, **details}, status)

    remove_scratch_files(home.nodes, name)
    store = ModelStore(home.nodes, name, retention_of(task, home.nodes, [name]))
    memory = StateFolder(home.memory, bool(own_plug_ins(scenario)), keeps_every_round=False, report=report)
    return Client(
        Node(line, exchange, config.address, store, Hooks(), report, retries=True),
        view,
        learner.engine,
        lambda: samples,
        lambda opening: True,
        scenario.seed,
        defenses,
        StateStore(memory, name, list(map(vars, defenses))),
        secret=secrets.token_hex(32),
    )


def _require_declared_defenses(task: records.Task, scenario: Scenario) -> None:
    """Or the server would report a privacy that this client does not give."""
    own = [records.Rule(**declaration(DEFENSE, entry)) for entry in scenario.defenses]
    for rule in task.defenses:
        built_in = DEFENSE.built_in.get(rule.name)
        if getattr(built_in, "on_client", Defense.on_client) is not Defense.on_client and rule not in own:
            raise BadSetting("defenses", f"the task declares {rule.name} with {rule.parameters}. Add just that here.")


def _start(client: Client, status: Status) -> tuple[int, int]:
    """After a restart, it goes on with the open round unless it has answered that."""
    line, view = client.node.line, client.view
    status.now("training")
    if not (opening := view.last_opening(line)):
        return 1, 0
    return opening.round_id + view.has_answered(line, opening.round_id), 0


def _fetch_final(client: Client, final: records.GlobalModel, config: ClientConfig) -> None:
    file, deadline = config.home.path / FINAL_MODEL, time.monotonic() + _FINAL_FETCH_SECONDS
    if file.exists() and file_digest(file) == final.sha256:
        return
    if final.size > client.view.task.max_model_size:
        raise RunFailed(f"the final model has {final.size} bytes, which is more than the task allows")
    try:
        with client.node.store.scratch() as path:
            client.node.fetch(client.view, final, path, lambda: time.monotonic() < deadline)
            shutil.move(path, file)
    except UnusableModel as error:
        raise RunFailed(f"the task has ended, but the server did not hand over the final model: {error}") from None
