"""Runs `fedwitness serve client`: it trains on its own data in each round that samples it."""

import inspect
import secrets
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedwitness.attacks.model_access import TaskModel
from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.defenses.budget import PrivacyBudget
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.exchange.routes import Exchange, Remote, only
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest, remove_scratch_files, retention_of
from fedwitness.fl_nodes.model_file import weights_to_bytes
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.nodes.worker import run_clients
from fedwitness.fl_nodes.weights import UnusableModel, size_limit
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting, RunFailed
from ..experiment.commitments import Committer
from ..experiment.data import load_data
from ..experiment.learner import Learner
from ..experiment.nodes import ClientSetup, build_client
from ..experiment.training import objective_of
from ..plugins.experiments import MODEL
from ..plugins.rules import DEFENSE
from ..runs.folder import replacing
from ..scenarios.own_code import own_plug_ins
from ..scenarios.schema import Scenario
from .admission import Enrolment
from .agreement import agree_with_task, require_task_model
from .calls import NOT_SECURE, REMOVED, SUMS_TOO_FEW, TOO_LATE, ServerCalls
from .config import ClientConfig
from .connections import connect_to_gateway, exchange_of
from .enrolment import Admission
from .floor import floor_error, mismatch_on_ledger
from .logging import describe_members, describe_protection, log_event
from .own_data import Reading
from .runtime import DeployedClient
from .status import Status, own_listener

FINAL_MODEL = "final.safetensors"
_CALL_SECONDS = 0.5
_RETRY_SECONDS = 2.0
_FINAL_FETCH_SECONDS = 60.0


def serve_client(config: ClientConfig, status: Status) -> None:
    scenario = config.scenario()
    defenses = _own_defenses(scenario)
    data = load_data(scenario.data, ignore, objective_of(scenario).targets)
    _log_notes(data, status)
    _check_model(scenario, data, status)
    listener, application = own_listener(config), Enrolment(config)
    status.serve_health()
    signer, admission = application.await_admission(status)
    exchange = exchange_of(config, admission.roots, config.fetch_timeout)
    gateway = connect_to_gateway(config, signer, admission.roots, status)
    calls = ServerCalls(exchange, signer, _server_of(admission), config.floor)
    try:
        view = _await_task(config, gateway, calls, admission, status)
        try:
            client, learner = _client(config, scenario, data, defenses, view, gateway, exchange, admission, status)
        except BadSetting:
            calls.leaving()
            raise
        calls.accepting()  # It may have left before.
        exchange.server(listener, only(config.name), {config.name: client.holder}).start()
        final = run_clients(
            {config.name: client},
            gateway,
            partial(_start, client, status),
            lambda cohort: [client] if config.name in cohort else [],
        )
        _fetch_final(client, learner, final, config)
        if final.sha256 == view.global_record(gateway, view.first_round).sha256:
            status.log("warning: no round changed the model, so the final model is the one that the task started from")
    except Refusal as refusal:
        if refusal.reason == "conflict":
            fixed = "its address" if view.task.commitments else "its address and its number of samples"
            raise BadSetting(
                "", f"{fixed} cannot change once it has joined. Undo that, or ask to be admitted under a new name."
            ) from None
        if refusal.reason == "too-many-samples":
            raise BadSetting("data", f"{refusal}. Set data.samples_per_client.") from None
        if refusal.reason not in ("not-a-member", "finished"):
            raise
        calls.done()
        status.set_state(
            "removed" if refusal.reason == "not-a-member" else "finished", f"It takes no more part: {refusal}."
        )
        return
    calls.done()
    status.set_state("finished", f"The final model is {config.home.path / FINAL_MODEL}.")


def _log_notes(data: DataSet, status: Status) -> None:
    for note in data.notes:
        status.log(f"data: {note}")


def _check_model(scenario: Scenario, data: DataSet, status: Status) -> None:
    """Build the model now, so that a broken one fails before the task waits for this client."""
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
        if not (has_step(defense, "on_client") or has_step(defense, "on_peer_request")):
            raise BadSetting(f"defenses.{n}", "it has no step on a client. It belongs in the server's config.")
    return defenses


def _await_task(
    config: ClientConfig, gateway: GatewayClient, calls: ServerCalls, admission: Admission, status: Status
) -> TaskView:
    """Call the server until this client is in the task. Raises `BadSetting` if the task protects it too little."""
    while not _is_on_the_ledger(gateway, admission):
        if (answer := calls.here()) == REMOVED:
            raise Refusal("not-a-member", "the server says so")
        if answer == TOO_LATE:
            raise Refusal("finished", "the task ended before this client called")
        if answer in (NOT_SECURE, SUMS_TOO_FEW):
            raise floor_error(answer, config.floor)
        status.set_state("awaiting the task", "" if answer else f"The server at {admission.server_address} is away.")
        time.sleep(_CALL_SECONDS)
    # The server's answer only saves waiting. What counts is the task that it signed.
    view = TaskView(gateway, admission.task_id, admission.server_key)
    if why := mismatch_on_ledger(config, view, gateway):
        calls.here()  # So that the server logs it.
        raise floor_error(why, config.floor)
    status.log(describe_protection(view.task))
    status.log(describe_members(view.roster.clients))
    return view


def _is_on_the_ledger(gateway: GatewayClient, admission: Admission) -> bool:
    try:
        gateway.call("nodeGet", task_id=admission.task_id, node_id=SERVER)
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
    view: TaskView,
    gateway: GatewayClient,
    exchange: Exchange,
    admission: Admission,
    status: Status,
) -> tuple[Client, Learner]:
    home, name = config.home, config.name
    task, number = view.task, config.share.number if config.share else 0
    reading = Reading(model=task.model, share=number if config.share or scenario.data.samples_per_client else None)
    as_given, (scenario, algorithm, defenses) = scenario, agree_with_task(scenario, task, defenses)
    data, samples = reading.samples(scenario, data)
    _log_notes(data, status)
    learner = Learner(scenario, data, will_fork=False)
    require_task_model(learner, task.model, status.log)
    emit = partial(log_event, status=status, metric=task.metric)
    remove_scratch_files(home.nodes, name)
    store = ModelStore(home.nodes, name, retention_of(task, home.nodes, [name]))
    fetch_frozen = partial(_fetch_frozen, exchange, gateway.signer, admission, ModelStore(home.nodes, name), status)
    try:
        engine = learner.engine_for(task.model, fetch_frozen)
    except UnusableModel as error:
        raise RunFailed(f"the server's file of frozen tensors does not fit its own task: {error}") from None
    state = StateFolder(home.memory, bool(own_plug_ins(scenario)), rounds_kept=0, emit=emit)
    model = TaskModel(lambda: engine, data, task.model.tensors)
    budget = PrivacyBudget(config.own_state / "privacy-budget.json", defenses, task.rounds, len(samples[0]), status.log)
    setup = ClientSetup(scenario, view, model, algorithm, defenses, state, secret=secrets.token_hex(32), budget=budget)
    if task.commitments:
        reading.write(as_given, config.own_state)
        setup = replace(setup, committer=Committer(scenario, view, engine, data, defenses, home.openings))
    runtime = DeployedClient(config.peers)
    node = Node(gateway, exchange, config.address, store, emit, runtime, peer_address=config.witness_for.get)
    return build_client(setup, node, lambda: samples), learner


def _fetch_frozen(
    exchange: Exchange,
    signer: Signer,
    admission: Admission,
    store: ModelStore,
    status: Status,
    file: records.FrozenFile,
) -> Path:
    """Fetch the task's frozen tensors from the server, unless this client has done so before."""
    if file.size > size_limit(file.tensors):
        raise RunFailed(f"the task's file of frozen tensors has {file.size} bytes, which is more than they need")
    while not store.path(file.sha256).exists():
        status.set_state("awaiting the task", f"It fetches the model's frozen tensors, {file.size} bytes.")
        try:
            store.receive(file, SERVER, exchange.download_file(signer, _server_of(admission), file))
        except UnusableModel as error:
            status.log(f"the frozen tensors did not arrive: {error}. It keeps trying.")
            time.sleep(_RETRY_SECONDS)
    return store.path(file.sha256)


def _server_of(admission: Admission) -> Remote:
    return Remote(SERVER, admission.server_key, admission.server_address)


def _start(client: Client, status: Status) -> tuple[int, int]:
    """Return the round to start with: after a restart the open one, unless the client has answered that."""
    gateway, view = client.node.gateway, client.view
    status.set_state("training")
    if not (record := view.last_global_record(gateway)):
        return 1, 0
    return record.round_id + view.has_answered(gateway, record.round_id), 0


def _fetch_final(client: Client, learner: Learner, final: records.GlobalModel, config: ClientConfig) -> None:
    """Write the whole final model, with any frozen and tied tensors, which are in no round's file."""
    file, task, store = config.home.path / FINAL_MODEL, client.view.task, client.node.store
    if file.exists() and file_digest(file) == final.sha256:
        return
    if final.size > task.max_model_size:
        raise RunFailed(f"the final model has {final.size} bytes, which is more than the task allows")
    deadline, wanted = time.monotonic() + _FINAL_FETCH_SECONDS, records.FileRef(sha256=final.sha256, size=final.size)
    try:
        if not store.path(final.sha256).exists():
            keep = partial(store.receive, wanted, SERVER)
            client.node.fetch(client.view, final, wanted, keep, lambda: time.monotonic() < deadline)
        with replacing(file) as draft:
            if task.model.frozen or task.model.tied:
                weights = store.load(final.sha256, SERVER, task.model.tensors)
                draft.write_bytes(weights_to_bytes(learner.whole_model(task.model, weights)))
            else:
                shutil.copyfile(store.path(final.sha256), draft)
    except UnusableModel as error:
        raise RunFailed(f"the task has ended, but the server did not hand over the final model: {error}") from None
