"""What each process of a run does: the gateway, the relay, the server, and workers that host clients."""

import asyncio
import copy
import logging
import multiprocessing
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from fedwitness.attacks.base import CLIENT_HOOKS, SERVER_HOOKS, TRAFFIC_HOOKS, overridden
from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.collusion import Collusion
from fedwitness.attacks.on_nodes import NodeAttacks
from fedwitness.attacks.on_traffic import tap_for
from fedwitness.chaincode.records import GlobalModel
from fedwitness.fl_nodes.client import Client, Willing
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.exchange import Exchange, Holder
from fedwitness.fl_nodes.hooks import Report
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.node import Node
from fedwitness.fl_nodes.server import Server
from fedwitness.fl_nodes.store import ModelStore
from fedwitness.fl_nodes.task_view import TaskView
from fedwitness.fl_nodes.worker import run_clients
from fedwitness.interceptor.preamble import Dialer, Door
from fedwitness.interceptor.relay import Relay
from fedwitness.ledger_gateway.client import Gateway, GatewayClient
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.serving import address_of, listen_on_loopback
from fedwitness.network.consortium import SERVER

from ..run_folder import RunFolder
from .experiment import Experiment
from .ledgers import RunLedger


@dataclass(frozen=True)
class Role:
    name: str
    listeners: list[socket.socket]
    play: Callable[[], None]


class Roles:
    """Made once, before the processes fork. Every port is bound here, so they may start in any order."""

    def __init__(self, experiment: Experiment, ledger: RunLedger, folder: RunFolder, report: Report) -> None:
        self._experiment = experiment
        self._scenario = scenario = experiment.scenario
        self._ledger = ledger
        self._consortium = consortium = ledger.consortium
        self._folder = folder
        self._report = report
        self._round_in_progress = multiprocessing.RawValue("q", 0)
        self._doors: dict[str, Door] = {}

        self.gateway = Role("the gateway", [listen_on_loopback() for _ in range(ledger.gateways)], self._play_gateway)
        self.relay = Role("the interceptor", [listen_on_loopback()], self._play_relay)
        self.server = self._behind_door("the server", [SERVER], self._play_server)
        count = min(scenario.workers, scenario.clients.count)
        groups = [scenario.client_ids[n::count] for n in range(count)]
        self.workers = [
            self._behind_door(_worker_name(g), g, partial(self._play_clients, n, g)) for n, g in enumerate(groups)
        ]
        together = self._campaigns(("attack_together",))
        self._collusion = (
            Collusion(self._campaigns(CLIENT_HOOKS), count, experiment.data.classes, report) if together else None
        )
        self.adversaries = [Role("the colluders", [], self._collusion.serve)] if self._collusion else []

        self._dialer = Dialer(self.relay.listeners[0].getsockname())
        self._gateways = [
            Gateway(address_of(listener), signer.identity.public_key, ledger.ledger_id, consortium.roots)
            for listener, signer in zip(self.gateway.listeners, consortium.gateways, strict=False)
        ]

    def _behind_door(self, name: str, node_ids: list[str], play: Callable[[socket.socket], None]) -> Role:
        listener = listen_on_loopback()
        self._doors.update(dict.fromkeys(node_ids, Door(listener.getsockname())))
        return Role(name, [listener], partial(play, listener))

    def _play_gateway(self) -> None:
        consortium = self._consortium
        signal.signal(signal.SIGTERM, _stop_once)
        with suppress(_Stop), self._ledger.open() as ledgers, ExitStack() as servers:
            for listener, ledger, signer in zip(self.gateway.listeners, ledgers, consortium.gateways, strict=False):
                servers.enter_context(gateway_server(listener, ledger, signer, consortium.roots))
            while True:
                time.sleep(0.1)  # A signal that reaches another thread would not end a longer wait.

    def _play_relay(self) -> None:
        taps = [
            tap_for(campaign, SERVER, lambda: int(self._round_in_progress.value), self._report)
            for campaign in self._campaigns(TRAFFIC_HOOKS)
        ]
        # Not asyncio.run, which on a failure would tear down every connection.
        asyncio.new_event_loop().run_until_complete(Relay(self.relay.listeners[0], self._doors, taps).serve())

    def _play_server(self, listener: socket.socket) -> None:
        experiment, settings, signer = self._experiment, self._scenario.clients, self._consortium.server
        task, own = experiment.task(self._ledger.task_id, self._consortium), experiment.server_data()

        def report(kind: str, /, **details: Any) -> None:
            if kind == "metadataPublish":
                self._round_in_progress.value = details["round_id"]
            self._report(kind, **details)

        server = Server(
            self._node(signer, self._campaigns(SERVER_HOOKS), report),
            task,
            Hyperparameters.read(settings.model_dump()),
            experiment.server_rules(task),
            own,
            self._scenario.server.round_timeout,
        )
        self._exchange.server(listener, self._doors[SERVER].admit, {SERVER: Holder(signer, server.file_for)}).start()
        server.run(own.engine.get_parameters())

    def _play_clients(self, number: int, node_ids: list[str], listener: socket.socket) -> None:
        campaigns = self._campaigns(CLIENT_HOOKS)
        if self._collusion:
            self._collusion.listen(number)
        nodes = [
            self._node(
                self._consortium.clients[node_id],
                [c for c in campaigns if node_id in c.targets],
                self._report,
            )
            for node_id in node_ids
        ]
        view = TaskView(nodes[0].line, self._ledger.task_id, self._consortium.server.identity.public_key)
        clients = {
            node.node_id: Client(
                node,
                view,
                self._experiment.learner.engine,
                partial(self._own_data, node.node_id),
                self._willingness(node.node_id),
                self._scenario.seed,
                copy.deepcopy(self._experiment.client_defenses),
            )
            for node in nodes
        }
        holders = {node_id: Holder(client.node.line.signer, client.file_for) for node_id, client in clients.items()}
        self._exchange.server(listener, self._doors[node_ids[0]].admit, holders).start()
        run_clients(clients)

    @cached_property
    def _exchange(self) -> Exchange:
        """Made after the fork, so that each process has its own connections."""
        tls, timeout = self._scenario.network.tls, self._scenario.server.fetch_timeout
        return Exchange(self._consortium.roots, tls, self._dialer, Connections(), timeout)

    def _node(self, signer: Signer, campaigns: list[Campaign], report: Report) -> Node:
        tensors, classes = self._experiment.learner.spec.tensors, self._experiment.data.classes
        gateway = self._gateways[self._consortium.homes[signer.node_id] if len(self._gateways) > 1 else 0]
        return Node(
            line=GatewayClient(gateway, signer, self._exchange.connections),
            exchange=self._exchange,
            address=self._dialer.address,
            store=ModelStore(self._folder.nodes, signer.node_id),
            hooks=NodeAttacks(signer.node_id, campaigns, tensors, classes, report, self._collusion),
            report=report,
        )

    def _campaigns(self, hooks: tuple[str, ...]) -> list[Campaign]:
        return [campaign for campaign in self._experiment.campaigns if overridden(campaign.attack, hooks)]

    def _own_data(self, node_id: str) -> tuple[Samples, Samples]:
        data, share = self._experiment.data, self._experiment.shares[node_id]
        return data.train[share.train], data.test[share.test]

    def _willingness(self, node_id: str) -> Willing:
        rules = [r for r in self._scenario.clients.decline if r.clients == ["all"] or node_id in r.clients]

        def willing(opening: GlobalModel) -> bool:
            return not any(rule.applies(opening.round_id, opening.test_accuracy) for rule in rules)

        return willing


def _worker_name(node_ids: list[str]) -> str:
    return f"the worker of {', '.join(node_ids[:3])}{' and others' if len(node_ids) > 3 else ''}"


class _Stop(BaseException):
    pass


def _stop_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not cut the ledger's closing short.
    logging.disable()  # Requests in flight are about to fail, as they should.
    raise _Stop
