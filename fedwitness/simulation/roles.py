"""What each process of a run does: the gateway, the interceptor, the server, and workers that host clients."""

import copy
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from fedwitness.attacks.base import CLIENT_HOOKS, SERVER_HOOKS, TRAFFIC_HOOKS
from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.collusion import Collusion
from fedwitness.attacks.on_ledger import GatewayAttacks
from fedwitness.attacks.on_nodes import NodeAttacks
from fedwitness.attacks.on_traffic import Ends
from fedwitness.chaincode.records import GlobalModel, Task, in_node_order
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.exchange.retention import Retention
from fedwitness.fl_nodes.exchange.routes import Exchange, Holder
from fedwitness.fl_nodes.exchange.store import ModelStore, retention_of
from fedwitness.fl_nodes.exchange.transfers import MAX_OPEN
from fedwitness.fl_nodes.nodes.client import Client, Willing
from fedwitness.fl_nodes.nodes.hooks import Report
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.server import Server
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.nodes.steps import Step
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.nodes.worker import run_clients
from fedwitness.ledger_gateway.client import REPLY_SECONDS, Gateway, GatewayClient
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.calling import MAX_KEPT, Connections
from fedwitness.ledger_gateway.transport.open_files import share_of_files
from fedwitness.network.consortium import SERVER

from ..experiment.experiment import Experiment
from ..experiment.training import hyperparameters_of
from ..runs.folder import RunFolder
from ..runs.journal import stored_events
from ..scenarios.own_code import own_plug_ins
from .gpus import usable_gpus, use_gpu
from .heartbeats import Heartbeats
from .interception import Interception
from .ledgers import RunLedger
from .load_balancing import LoadBalancer
from .rendezvous import Rendezvous
from .repair import Inheritance
from .supervision import SupervisedServer, SupervisedWorker
from .watchdog import Side, Watchdog
from .wiring import Wiring

# A client gives up on a silent gateway after round_timeout, but never sooner than this.
_LEAST_PATIENCE = 20.0
# Where traffic is slowed on purpose, a transfer may have little of its timeout to spare for a pause.
_PAUSE_IN_SLOWED_TRAFFIC = 1.0


@dataclass(frozen=True)
class Role:
    name: str
    side: Side
    listeners: list[socket.socket]
    play: Callable[[], None]


class Roles:
    """Made once, before the processes fork. Every port is bound here, so they may start in any order."""

    def __init__(
        self,
        experiment: Experiment,
        ledger: RunLedger,
        wiring: Wiring,
        folder: RunFolder,
        report: Report,
        inheritance: Inheritance | None,
    ) -> None:
        self._inheritance = inheritance
        self._experiment = experiment
        self._scenario = scenario = experiment.scenario
        self._ledger = ledger
        self._consortium = consortium = ledger.consortium
        self._folder = folder
        self._report = report
        self._wiring = wiring
        self._gpus = usable_gpus() if scenario.device == "cuda" else []
        self._memory = StateFolder(folder.memory, bool(own_plug_ins(scenario)), scenario.keep_models == "all", report)
        self.watchdog = Watchdog(scenario, {Step(*event["step"]) for event in stored_events(folder.journal, "stuck")})
        experiment.campaigns = [replace(campaign, watch=self.watchdog.watch) for campaign in experiment.campaigns]

        self._gateway_names = [f"gateway-{n + 1}" for n in range(ledger.gateways)]
        listeners = [wiring.listen([name], is_gateway=True) for name in self._gateway_names]
        self.gateway = Role("the gateway", "network", listeners, self._play_gateway)
        self.server = self._listening("the server", "server", [SERVER], self._play_server)
        barred = inheritance.repair.barred if inheritance else []
        members = in_node_order(set(scenario.client_ids).difference(barred))
        count = min(scenario.workers, len(members))
        # The barred keep an address, since attacks and links may name them.
        self.workers = [
            self._listening(
                _worker_name(group), "clients", group + ([] if n else barred), partial(self._play_clients, n, group)
            )
            for n, group in enumerate(members[n::count] for n in range(count))
        ]
        on_clients, together = (experiment.campaigns_with(hooks) for hooks in (CLIENT_HOOKS, ("attack_together",)))
        # Attacks, defences and retention keep state in the client's process, and a tap would see new connections.
        is_stateless = scenario.keep_models == "all" and not experiment.client_defenses
        movable = (
            set(members).difference(*(campaign.targets for campaign in experiment.campaigns)) if is_stateless else set()
        )
        homes = {client: place % count for place, client in enumerate(members)}
        self._balancer = LoadBalancer(
            count, homes, {client: len(experiment.shares[client].train) for client in members}, movable
        )
        self._collusion = Collusion(on_clients, count, experiment.data.classes, report) if together else None
        self.adversaries = (
            [Role("the colluders", "clients", [], partial(self._play_colluders, self._collusion))]
            if self._collusion
            else []
        )

        ends = Ends(SERVER, frozenset(scenario.client_ids), frozenset(self._gateway_names))
        self._interception = Interception(experiment, wiring, ends, ModelStore(folder.nodes, SERVER), report)
        self.interceptor = Role("the interceptor", "network", wiring.listeners, self._play_interceptor)
        self._gateways = [
            Gateway(wiring.address(name), signer.identity.public_key, ledger.ledger_id, consortium.roots)
            for name, signer in zip(self._gateway_names, consortium.gateways, strict=False)
        ]
        self.cast = [self.gateway, self.interceptor, self.server, *self.workers, *self.adversaries]
        self.rendezvous = Rendezvous(scenario.client_ids, count)
        self.heartbeats = Heartbeats(len(self.cast), self._longest_harmless_pause())
        self.watchdog.expect([role.side for role in self.cast])

    def _longest_harmless_pause(self) -> float:
        server = self._scenario.server
        seconds = min(server.fetch_timeout, server.round_timeout, _LEAST_PATIENCE) / 2
        is_slowed = self._scenario.network.links or self._experiment.campaigns_with(TRAFFIC_HOOKS)
        return min(seconds, _PAUSE_IN_SLOWED_TRAFFIC) if is_slowed else seconds

    def _confirms_failure(self, waiting_since: float | None) -> bool:
        self.heartbeats.await_all()
        if waiting_since is None:
            return True
        self.watchdog.require_free_network()
        return not self.heartbeats.stood_still_since(waiting_since)

    def _listening(self, name: str, side: Side, node_ids: list[str], play: Callable[[socket.socket], None]) -> Role:
        listener = self._wiring.listen(node_ids)
        return Role(name, side, [listener], partial(play, listener))

    def _play_gateway(self) -> None:
        consortium, failures = self._consortium, list[Exception]()
        campaigns = self._experiment.campaigns_with(("attack_showing",))
        shows = GatewayAttacks(campaigns, SERVER, self._report, failures.append).shows
        signal.signal(signal.SIGTERM, _stop_once)
        with suppress(_Stop), self._ledger.open() as ledgers, ExitStack() as servers:
            for listener, ledger, signer in zip(self.gateway.listeners, ledgers, consortium.gateways, strict=False):
                servers.enter_context(gateway_server(listener, ledger, signer, consortium.roots, shows))
            while not failures:
                time.sleep(0.1)  # A signal that reaches another thread would not end a longer wait.
            raise failures[0]

    def _play_interceptor(self) -> None:
        self._wiring.enter("router")
        line = self._line(next(iter(self._consortium.clients.values())), is_own=True)
        view = cache(partial(self._view, line))

        def read_round(round_id: int) -> list[dict[str, Any]]:
            if self._inheritance and round_id == self._inheritance.repair.parent.round_id:
                return self._inheritance.records_of_last_round()
            return [record.model_dump() for record in view().models(line, round_id)]

        self._interception.serve(read_round, self._memory)

    def _play_colluders(self, collusion: Collusion) -> None:
        self._wiring.enter("clients")
        collusion.serve(self._memory)

    def _play_server(self, listener: socket.socket) -> None:
        self._wiring.enter("server")
        use_gpu(self._gpus, len(self.workers))
        experiment, signer = self._experiment, self._consortium.server
        task_id, inheritance = self._ledger.task_id, self._inheritance
        with self.watchdog.watch(Step("building the model", 0, SERVER)):
            own = experiment.server_data(self._memory, beside_clients=True)
        task = self._stored_task() or (
            inheritance.task(task_id) if inheritance else experiment.task(task_id, self._consortium)
        )
        hooks, timeout = (
            self._hooks(SERVER, experiment.campaigns_with(SERVER_HOOKS)),
            self._scenario.server.round_timeout,
        )
        server = Server(
            self._node(signer, hooks, retention_of(task, self._folder.nodes, [SERVER])),
            task,
            hyperparameters_of(self._scenario),
            experiment.server_rules(task),
            own,
            timeout,
            SupervisedServer(self._folder, self._interception, self.rendezvous, self.watchdog, timeout),
            self._memory,
        )
        self._serve(listener, {SERVER: Holder(signer, server.file_for)})
        server.run(own.engine.get_parameters(), inheritance.past() if inheritance else [])

    def _stored_task(self) -> Task | None:
        """A run goes on under the task that it created, which may declare an earlier version of the rules."""
        line = self._line(self._consortium.server)
        try:
            line.call("taskGet", task_id=self._ledger.task_id)
        except Refusal as refusal:
            if refusal.reason != "no-task":
                raise
            return None
        return self._view(line).task

    def _play_clients(self, number: int, node_ids: list[str], listener: socket.socket) -> None:
        self._wiring.enter("clients")
        use_gpu(self._gpus, number)
        campaigns = self._experiment.campaigns_with(CLIENT_HOOKS)
        if self._collusion:
            self._collusion.listen(number)
        lookout = self._line(self._consortium.clients[node_ids[0]], is_own=True)
        view = self._view(lookout)
        retention = retention_of(view.task, self._folder.nodes, node_ids)
        with self.watchdog.watch(Step("building the model", 0, node_ids[0])):
            engine = self._experiment.learner.engine

        def make_client(node_id: str) -> Client:
            hooks = self._hooks(node_id, [c for c in campaigns if node_id in c.targets])
            defenses = copy.deepcopy(self._experiment.client_defenses)
            return Client(
                self._node(self._consortium.clients[node_id], hooks, retention),
                view,
                engine,
                partial(self._own_data, node_id),
                self._willingness(node_id, view.task),
                self._scenario.seed,
                defenses,
                StateStore(self._memory, node_id, [*hooks.remembered, *map(vars, defenses)]),
                on_answering=partial(self.rendezvous.answer, node_id),
            )

        clients, guest = {node_id: make_client(node_id) for node_id in node_ids}, lru_cache(MAX_KEPT)(make_client)

        def deal(cohort: list[str]) -> list[Client]:
            return [clients.get(node_id) or guest(node_id) for node_id in self._balancer.deal(cohort)[number]]

        self._serve(listener, {node_id: client.holder for node_id, client in clients.items()})
        host = SupervisedWorker(self.rendezvous, self.watchdog, self._scenario.server.round_timeout, self._report)
        run_clients(clients, lookout, partial(self.rendezvous.await_start, number), deal, host)

    def _serve(self, listener: socket.socket, holders: dict[str, Holder]) -> None:
        self._exchange.server(listener, partial(self._wiring.admit, next(iter(holders))), holders).start()

    def _view(self, line: GatewayClient) -> TaskView:
        return TaskView(line, self._ledger.task_id, self._consortium.server.identity.public_key)

    def _line(self, signer: Signer, *, is_own: bool = False) -> GatewayClient:
        """With `is_own`, it is the line of a whole process, which only borrows the node's identity."""
        node_id = signer.node_id
        home = self._consortium.homes[node_id] if len(self._gateways) > 1 else 0
        dial = partial(self._wiring.dial_gateway, None if is_own else node_id, self._gateway_names[home])
        in_a_round = min(max(self._scenario.server.round_timeout, _LEAST_PATIENCE), REPLY_SECONDS)
        patience = REPLY_SECONDS if is_own or node_id == SERVER else in_a_round
        return GatewayClient(
            self._gateways[home], signer, self._exchange.connections, dial, patience, self.heartbeats.await_launcher
        )

    @cached_property
    def _exchange(self) -> Exchange:
        """Made after the fork, so that each process has its own connections."""
        tls, timeout = self._scenario.network.tls, self._scenario.server.fetch_timeout
        # The interceptor has two files for each connection of each process, kept or in use.
        share = 1 / (4 * (len(self.workers) + 1))
        kept, in_use = share_of_files(share, MAX_KEPT), share_of_files(share, MAX_OPEN)
        return Exchange(self._consortium.roots, tls, self._wiring.dial, Connections(kept), timeout, in_use)

    def _hooks(self, node_id: str, campaigns: list[Campaign]) -> NodeAttacks:
        tensors, classes = self._experiment.learner.spec.tensors, self._experiment.data.classes
        return NodeAttacks(node_id, campaigns, tensors, classes, self._report, self._collusion)

    def _node(self, signer: Signer, hooks: NodeAttacks, retention: Retention | None) -> Node:
        return Node(
            line=self._line(signer),
            exchange=self._exchange,
            address=self._wiring.address(signer.node_id),
            store=ModelStore(self._folder.nodes, signer.node_id, retention),
            hooks=hooks,
            report=self._report,
            confirms_failure=self._confirms_failure,
        )

    def _own_data(self, node_id: str) -> tuple[Samples, Samples]:
        data, share = self._experiment.data, self._experiment.shares[node_id]
        return data.train[share.train], data.test[share.test]

    def _willingness(self, node_id: str, task: Task) -> Willing:
        rules = [r for r in self._scenario.clients.decline if r.clients == ["all"] or node_id in r.clients]

        def willing(opening: GlobalModel) -> bool:
            accuracy = opening.test_accuracy if task.rules_version == 1 else opening.median_test_accuracy
            return not any(rule.applies(opening.round_id, accuracy) for rule in rules)

        return willing


def _worker_name(node_ids: list[str]) -> str:
    return f"the worker of {', '.join(node_ids[:3])}{' and others' if len(node_ids) > 3 else ''}"


class _Stop(BaseException):
    pass


def _stop_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not cut the ledger's closing short.
    logging.disable()  # Requests in flight are about to fail, as they should.
    raise _Stop
