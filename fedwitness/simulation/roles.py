"""What each process of a run does: the gateway, the interceptor, the server, and workers that host clients."""

import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

from fedwitness.attacks.base import CLIENT_HOOKS, GATEWAY_HOOKS, TRAFFIC_HOOKS
from fedwitness.attacks.collusion import Collusion
from fedwitness.attacks.on_ledger import GatewayAttacks
from fedwitness.attacks.on_traffic import Ends
from fedwitness.chaincode.records import Member, Task, in_node_order
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.exchange.routes import Holder
from fedwitness.fl_nodes.exchange.store import ModelStore, retention_of
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.steps import Step
from fedwitness.fl_nodes.nodes.worker import run_clients
from fedwitness.fl_nodes.parts import has_state
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.network.consortium import SERVER

from ..experiment.client_data import data_loader
from ..experiment.colluders import known_task
from ..experiment.experiment import Experiment
from ..experiment.nodes import ClientSetup, build_client, build_server, committer_of, task_model
from ..runs.events import StepHung
from ..runs.folder import RunFolder
from ..runs.journal import read_events
from ..scenarios.own_code import own_plug_ins
from .connections import LEAST_GATEWAY_TIMEOUT, Connector, gateway_names
from .gpus import usable_gpus, use_gpu
from .heartbeats import Heartbeats
from .interception import Interception
from .ledgers import RunLedger
from .load_balancing import LoadBalancer
from .node_network import NodeNetwork
from .rendezvous import Rendezvous
from .repair import Inheritance
from .shared_store import SharedStore
from .supervision import SupervisedClients, SupervisedServer, Supervisor
from .watchdog import Side, Watchdog

# Where traffic is slowed on purpose, a transfer may have little of its timeout to spare for a pause.
_PAUSE_IN_SLOWED_TRAFFIC = 1.0
# The clients of other workers that a worker keeps ready.
_MOST_GUESTS = 256


@dataclass(frozen=True)
class Role:
    """One process of a run."""

    name: str
    side: Side
    listeners: list[socket.socket]
    run: Callable[[], None]


class Roles:
    """A run's processes. Made once, before they fork. Every port is bound here, so they may start in any order."""

    def __init__(
        self,
        experiment: Experiment,
        ledger: RunLedger,
        network: NodeNetwork,
        folder: RunFolder,
        emit: Emit,
        inheritance: Inheritance | None,
    ) -> None:
        self._inheritance = inheritance
        self._experiment = experiment
        self._scenario = scenario = experiment.scenario
        self._ledger = ledger
        self._consortium = ledger.consortium
        self._folder = folder
        self._emit = emit
        self._network = network
        self._gpus = usable_gpus() if scenario.device == "cuda" else []
        rounds_kept = None if scenario.keep_models == "all" else scenario.keep_models
        self._state = StateFolder(folder.memory, bool(own_plug_ins(scenario)), rounds_kept, emit)
        self.watchdog = Watchdog(scenario, {Step(*event.step) for event in read_events(folder.journal, StepHung)})
        experiment.campaigns = [replace(campaign, watch=self.watchdog.watch) for campaign in experiment.campaigns]

        listeners = [network.listen([name], is_gateway=True) for name in gateway_names(ledger)]
        self.gateway = Role("the gateway", "network", listeners, self._run_gateway)
        server = self._listening("the server", "server", [SERVER], self._run_server)
        barred = inheritance.repair.barred if inheritance else []
        members = in_node_order(set(scenario.client_ids).difference(barred))
        count = min(scenario.workers, len(members))
        # The barred keep an address, since attacks and links may name them.
        self.workers = [
            self._listening(
                _worker_name(own), "clients", own + ([] if n else barred), partial(self._run_clients, n, own)
            )
            for n, own in enumerate(members[n::count] for n in range(count))
        ]
        self._balancer = self._load_balancer(members, count)
        self._collusion, colluders = None, []
        if experiment.campaigns_with(("attack_together",)):
            self._collusion = Collusion(experiment.campaigns_with(CLIENT_HOOKS), count, emit)
            colluders = [Role("the colluders", "clients", [], partial(self._run_colluders, self._collusion))]

        ends = Ends(SERVER, frozenset(scenario.client_ids), frozenset(gateway_names(ledger)))
        self._interception = Interception(experiment, network, ends, ModelStore(folder.nodes, SERVER), emit)
        self._has_router = scenario.network.interceptor == "packets"
        has_taps = bool(experiment.campaigns_with(TRAFFIC_HOOKS))
        self.all = [self.gateway, server, *self.workers, *colluders]
        if has_taps or self._has_router:
            self.all.append(Role("the interceptor", "network", network.listeners, self._run_interceptor))
        else:
            for listener in network.listeners:
                listener.close()
        self.heartbeats = Heartbeats(len(self.all), self._longest_harmless_pause())
        self.watchdog.expect([role.side for role in self.all])
        rendezvous = Rendezvous(scenario.client_ids, count)
        timeout, expects_silence = (
            scenario.server.round_timeout,
            bool(experiment.campaigns_with(("attack_phase_reply",))),
        )
        self._supervisor = Supervisor(self.heartbeats, self.watchdog, rendezvous, timeout, expects_silence)
        may_stall = has_taps or bool(scenario.network.links or experiment.campaigns_with(GATEWAY_HOOKS))
        self._connector = Connector(scenario, ledger, network, self.heartbeats, count, may_stall, emit)

    def _load_balancer(self, members: list[str], workers: int) -> LoadBalancer:
        experiment, movable = self._experiment, set[str]()
        # Plug-ins and retention keep state in the client's process, and a tap would see new connections.
        keeps_state = experiment.defenses_with("on_client") or has_state(experiment.rules.algorithm)
        if self._scenario.keep_models == "all" and not keeps_state:
            movable = set(members).difference(*(campaign.targets for campaign in experiment.campaigns))
        homes = {client: place % workers for place, client in enumerate(members)}
        return LoadBalancer(workers, homes, {c: len(experiment.shares[c].train) for c in members}, movable)

    def _longest_harmless_pause(self) -> float:
        server = self._scenario.server
        seconds = min(server.fetch_timeout, server.round_timeout, LEAST_GATEWAY_TIMEOUT) / 2
        is_slowed = self._scenario.network.links or self._experiment.campaigns_with(TRAFFIC_HOOKS)
        return min(seconds, _PAUSE_IN_SLOWED_TRAFFIC) if is_slowed else seconds

    def _listening(self, name: str, side: Side, node_ids: list[str], run: Callable[[socket.socket], None]) -> Role:
        listener = self._network.listen(node_ids)
        return Role(name, side, [listener], partial(run, listener))

    def _run_gateway(self) -> None:
        consortium, failures = self._consortium, list[Exception]()
        campaigns = self._experiment.campaigns_with(GATEWAY_HOOKS)
        show = GatewayAttacks(campaigns, consortium.server, self._emit, failures.append).show if campaigns else None
        signal.signal(signal.SIGTERM, _stop_once)
        with suppress(_Stop), self._ledger.open() as ledgers, ExitStack() as servers:
            for listener, ledger, signer in zip(self.gateway.listeners, ledgers, consortium.gateways, strict=False):
                servers.enter_context(gateway_server(listener, ledger, signer, consortium.roots, show))
            while not failures:
                time.sleep(0.1)  # A signal that reaches another thread would not end a longer wait.
            raise failures[0]

    def _run_interceptor(self) -> None:
        self._network.enter("router")
        gateway = self._process_gateway()
        view = cache(partial(self._connector.view, gateway))

        def read_round(round_id: int) -> list[dict[str, Any]]:
            if self._inheritance and round_id == self._inheritance.repair.parent.round_id:
                return self._inheritance.records_of_last_round()
            return [record.model_dump() for record in view().models(gateway, round_id)]

        model = cache(lambda: task_model(self._experiment, view().task, self._folder.nodes))
        self._interception.serve(read_round, model, self._state)

    def _run_colluders(self, collusion: Collusion) -> None:
        self._network.enter("clients")
        view = self._connector.view(gateway := self._process_gateway())
        collusion.serve(self._state, known_task(self._experiment, view, gateway, self._folder.nodes))

    def _run_server(self, listener: socket.socket) -> None:
        self._network.enter("server")
        use_gpu(self._gpus, len(self.workers))
        signer, nodes, task = self._consortium.server, self._folder.nodes, self._task()
        store = SharedStore(nodes, SERVER, retention_of(task, nodes, [SERVER]))
        node = self._connector.node(signer, store, SupervisedServer(self._supervisor, self._folder, self._interception))
        server = build_server(self._experiment, task, node, nodes, self._state)
        self._connector.serve(listener, {SERVER: Holder(signer, server.file_for)})
        first_model = partial(self._experiment.learner.first_model, task.model)
        server.run(first_model, self._inheritance.rounds if self._inheritance else [])

    def _task(self) -> Task:
        """A run goes on under the task that it created, which may declare an earlier version of the rules."""
        consortium, task_id = self._consortium, self._ledger.task_id
        try:
            (gateway := self._connector.gateway(consortium.server)).call("taskGet", task_id=task_id)
            return self._connector.view(gateway).task
        except Refusal as refusal:
            if refusal.reason != "no-task":
                raise
        if self._inheritance:
            return self._inheritance.task(task_id)
        # In the order in which a deployed server lists them, since that decides each client's group.
        clients = consortium.clients
        members = [Member(node_id=n, public_key=clients[n].identity.public_key) for n in in_node_order(clients)]
        return self._experiment.task(task_id, consortium.server.identity.public_key, members)

    def _run_clients(self, number: int, node_ids: list[str], listener: socket.socket) -> None:
        self._network.enter("clients")
        use_gpu(self._gpus, number)
        experiment, nodes = self._experiment, self._folder.nodes
        if self._collusion:
            self._collusion.listen(number)
        view = self._connector.view(gateway := self._process_gateway(node_ids[0]))
        model, retention = task_model(experiment, view.task, nodes), retention_of(view.task, nodes, node_ids)
        with self.watchdog.watch(Step("building the model", 0, node_ids[0])):
            model.engine()
            committer = committer_of(experiment, view, model, self._folder.openings)
        rules, campaigns = experiment.rules, experiment.campaigns_with(CLIENT_HOOKS)
        setup = ClientSetup(
            self._scenario,
            view,
            model,
            rules.algorithm,
            rules.defenses,
            self._state,
            campaigns,
            self._collusion,
            experiment.noise_seed,
            committer=committer,
        )
        runtime = SupervisedClients(self._supervisor, self._emit, shares_reads=not self._can_tell_readers_apart())

        def make_client(node_id: str) -> Client:
            node = self._connector.node(
                self._consortium.clients[node_id], ModelStore(nodes, node_id, retention), runtime
            )
            return build_client(setup, node, data_loader(experiment, view.task, nodes, node_id, self._emit))

        clients, guest = {node_id: make_client(node_id) for node_id in node_ids}, lru_cache(_MOST_GUESTS)(make_client)

        def assign(cohort: list[str]) -> list[Client]:
            return [clients.get(node_id) or guest(node_id) for node_id in self._balancer.assign(cohort)[number]]

        self._connector.serve(listener, {node_id: client.holder for node_id, client in clients.items()})
        run_clients(clients, gateway, partial(self._supervisor.rendezvous.await_start, number), assign)

    def _can_tell_readers_apart(self) -> bool:
        """Whether an attack, a slow link or a capture could make anything of a client's own reads of the ledger."""
        experiment = self._experiment
        on_links = any(campaign.direction == "ledger" for campaign in experiment.campaigns)
        return on_links or bool(experiment.campaigns_with(GATEWAY_HOOKS)) or self._has_router

    def _process_gateway(self, client: str | None = None) -> GatewayClient:
        """Connect a whole process, under the identity of a client that is a member of the task."""
        signer = self._consortium.clients[client or next(iter(self._balancer.homes))]
        return self._connector.gateway(signer, for_process=True)


def _worker_name(node_ids: list[str]) -> str:
    return f"the worker of {', '.join(node_ids[:3])}{' and others' if len(node_ids) > 3 else ''}"


class _Stop(BaseException):
    pass


def _stop_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not cut the ledger's closing short.
    logging.disable()  # Requests in flight are about to fail, as they should.
    raise _Stop
