"""Runs a scenario's real server and clients on two threads, with a real ledger and signatures, and no socket."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import fedwitness
from fedwitness.attacks.base import CLIENT_HOOKS
from fedwitness.chaincode.records import Member
from fedwitness.experiment.client_data import data_loader
from fedwitness.experiment.experiment import UnforkedExperiment
from fedwitness.experiment.nodes import ClientSetup, build_client, build_server, committer_of, task_model
from fedwitness.fl_nodes.events import RoundScored, ignore
from fedwitness.fl_nodes.exchange.routes import Exchange, Holder, file_body
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, ServerRuntime
from fedwitness.fl_nodes.nodes.secure_client import RoundFollower
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway import jsonrpc, service
from fedwitness.ledger_gateway.client import Gateway, GatewayClient
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.network.consortium import open_consortium
from fedwitness.runs.folder import RunFolder
from tests.support.running import first_scenario

TINY = {"rounds": 3, "data": {"samples_per_client": 60}, "clients": {"count": 3}}


class DirectGateway(GatewayClient):
    def __init__(self, ledger, signer):
        super().__init__(Gateway("", None, ledger.ledger_id, None), signer, None)
        self._ledger = ledger

    def _post(self, request, seconds):
        session = service._Session(self._ledger, self.signer.identity)
        return json.loads(asyncio.run(jsonrpc.answer(request, session.dispatch)))


class DirectExchange(Exchange):
    """`is_blocked(caller, holder, path)` says which transfers fail."""

    def __init__(self, is_blocked):
        super().__init__(None, False, None, None, 1.0)
        vars(self).update(holders={}, is_blocked=is_blocked)

    def download(self, me, holder, path, size):
        serving, (_, kind, rest) = self.holders[holder.node_id], path.split("/", 2)
        body = file_body(serving.file_for(rest, me.identity)) if kind == "models" else serving.answer(path, me.identity)
        if not body or body[0] != size or self.is_blocked(me.node_id, holder.node_id, path):
            raise UnusableModel("unreachable", "it was refused")
        yield from body[1]


@dataclass
class Played:
    folder: Path
    scenario: object
    finish: object
    events: list

    @property
    def rounds(self):
        return [event for event in self.events if isinstance(event, RoundScored)]

    def audit(self):
        return fedwitness.audit(self.folder, rules=self.scenario.rules)


def play(folder, is_blocked=lambda *_: False, **keys):
    """Keyword arguments replace the top-level keys of `TINY`. Attacks on traffic and colluders do not run."""
    scenario, events = first_scenario(TINY | keys), []
    on_server, on_clients = (UnforkedExperiment(scenario, ignore) for _ in range(2))  # An engine for each thread.
    consortium, nodes = open_consortium(folder / "keys", scenario.client_ids), folder / "nodes"
    create_ledger(folder / "ledger", consortium.gateway, consortium.roots)
    exchange, state = DirectExchange(is_blocked), StateFolder(RunFolder(folder).memory, own_code=True)
    with closing(EmbeddedLedger(folder / "ledger", folder / "addresses", consortium.gateway)) as ledger:

        def node(signer, runtime):
            store = ModelStore(nodes, signer.node_id)
            return Node(DirectGateway(ledger, signer), exchange, signer.node_id, store, events.append, runtime)

        members = [Member(node_id=name, public_key=s.identity.public_key) for name, s in consortium.clients.items()]
        task = on_server.task("task", consortium.server.identity.public_key, members)
        task = task.model_copy(update={"witnesses": 0})  # Only a worker hears their calls.
        on_server.scenario = scenario.model_copy(
            update={"server": scenario.server.model_copy(update={"round_timeout": 20})}
        )
        server = build_server(on_server, task, node(consortium.server, ServerRuntime()), nodes, state)
        exchange.holders["server"] = Holder(consortium.server, server.file_for)
        view, rules = TaskView(server.node.gateway, "task", task.public_key), on_clients.rules
        setup = ClientSetup(scenario, view, task_model(on_clients, task, nodes), rules.algorithm, rules.defenses, state)
        setup, clients = replace(setup, campaigns=on_clients.campaigns_with(CLIENT_HOOKS)), {}
        setup = replace(setup, committer=committer_of(on_clients, view, setup.model, RunFolder(folder).openings))
        for name, signer in consortium.clients.items():
            load_data = data_loader(on_clients, task, nodes, name, events.append)
            clients[name] = build_client(setup, node(signer, ClientRuntime()), load_data)
            exchange.holders[name] = clients[name].holder
            clients[name].join()
        with ThreadPoolExecutor(1) as background:
            running = background.submit(server.run, partial(on_server.learner.first_model, task.model))
            try:
                _take_part(clients, view, server, running)
            except BaseException:
                server.node.runtime.is_worth_awaiting = lambda client: False
                raise
            return Played(folder, scenario, running.result(), events)


def _take_part(clients, view, server, running):
    gateway = DirectGateway(server.node.gateway._ledger, server.node.gateway.signer)
    gateway.timeout = 0.05
    for round_id in range(1, view.task.rounds + 1):
        if not (signed := view.await_global_record(gateway, round_id, lambda: not running.done())):
            return
        follower = RoundFollower(view, gateway, signed.record, lambda send: send())
        for client in map(clients.get, signed.record.cohort):
            if not (assignment := client.prepare(round_id, lambda: True)):
                continue
            if not view.task.secure:
                client.publish(client.store(client.train(assignment)), round_id)
            elif masking := client.offer(client.train(assignment)):
                follower.add(masking)
                client.publish(masking.key, round_id)
        if view.task.secure and signed.record.cohort:
            running.add_done_callback(lambda _, follower=follower: follower.close())
            follower.run()
