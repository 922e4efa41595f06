"""Runs a server with no data of its own and a real worker of silos, on two threads and with no socket."""

import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

import fedwitness
from fedwitness.chaincode.records import Member
from fedwitness.experiment.client_data import data_loader
from fedwitness.experiment.experiment import UnforkedExperiment
from fedwitness.experiment.nodes import ClientSetup, build_client, build_server, task_model
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.exchange.routes import Holder
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, ServerRuntime
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.nodes.worker import run_clients
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.network.consortium import open_consortium
from fedwitness.runs.entries import replay
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.stored_ledger import verified_blocks
from tests.support.in_process import DirectExchange, DirectGateway
from tests.support.running import first_scenario


class Crash(Exception):
    """Raised by a test's hook. The server then starts again."""


class NoData(UnforkedExperiment):
    has_data = False


def write_tables(folder, sizes=(60, 90, 150), one_class=()):
    """A table for each silo, with a class `sick` and a number `dose` that follow from three features."""
    rng, paths = np.random.default_rng(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for n, size in enumerate(sizes):
        x = rng.normal(n / 2, 1, (size, 3))
        dose = x @ [2, -1, 0.5] + rng.normal(0, 1 + n, size)
        sick = np.ones(size) if n in one_class else dose > 1
        paths.append(str(folder / f"silo-{n}.csv"))
        np.savetxt(paths[-1], np.c_[x, dose, sick], "%g", ",", header="a,b,c,dose,sick", comments="")
    return paths


@dataclass
class Scored:
    folder: object
    task: object
    finish: object
    events: list
    clients: dict

    def records(self, kind):
        found = (entry.transaction.record for entry in replay(verified_blocks(RunFolder(self.folder)), None))
        return [record for record in found if isinstance(record, kind)]

    def at_each_silo(self, sha256):
        """Returns each silo's held-out samples and its own score of that global model."""
        weights = ModelStore(self.folder / "nodes", "server").load(sha256, "server", self.task.model.tensors)
        found = {}
        for name, client in self.clients.items():
            client.trainer.engine.set_parameters(weights)
            held_out = client.trainer.load_data()[1]
            found[name] = held_out, client.trainer.engine.evaluate(held_out, all_metrics=True)
        return found

    def findings(self):
        report = fedwitness.audit(self.folder)
        found = [*report.findings, *report.unchecked, *(note for note in report.notes if "score" in note.code)]
        return [(f.kind, f.code, f.node_id) for f in found]


def play(folder, on_server=lambda server: None, on_clients=lambda clients: None, one_class=(), label="sick", **keys):
    """`on_server` may change each new server, and `on_clients` the silos. Other keywords are a scenario's."""
    other = "dose" if label == "sick" else "sick"
    data = {"name": "csv", "path": write_tables(folder / "tables", one_class=one_class), "partition": "natural"}
    given = {"rounds": 2, "data": data | {"label": label, "ignore": [other]}, "clients": {"count": 3}}
    scenario, events = first_scenario(given | {"server": {"round_timeout": 60}} | keys), []
    at_server, at_silos = NoData(scenario, ignore), UnforkedExperiment(scenario, ignore)
    consortium, nodes = open_consortium(folder / "keys", scenario.client_ids), folder / "nodes"
    create_ledger(folder / "ledger", consortium.gateway, consortium.roots)
    exchange, state = DirectExchange(lambda *_: False), StateFolder(RunFolder(folder).memory, own_code=True)
    members = [Member(node_id=name, public_key=s.identity.public_key) for name, s in consortium.clients.items()]
    task = at_server.task("task", consortium.server.identity.public_key, members)
    task = task.model_copy(update={"commitments": False})
    with closing(EmbeddedLedger(folder / "ledger", folder / "addresses", consortium.gateway)) as ledger:

        def node(signer, runtime):
            store = ModelStore(nodes, signer.node_id)
            return Node(DirectGateway(ledger, signer), exchange, signer.node_id, store, events.append, runtime)

        def new_server():
            server = build_server(at_server, task, node(consortium.server, ServerRuntime()), nodes, state)
            exchange.holders["server"] = Holder(consortium.server, server.file_for)
            on_server(server)
            return server

        server = new_server()
        view, rules = TaskView(server.node.gateway, "task", task.public_key), at_silos.rules
        setup = ClientSetup(scenario, view, task_model(at_silos, task, nodes), rules.algorithm, rules.defenses, state)
        clients = {
            name: build_client(setup, node(signer, ClientRuntime()), data_loader(at_silos, task, nodes, name))
            for name, signer in consortium.clients.items()
        }
        exchange.holders.update({name: client.holder for name, client in clients.items()})
        on_clients(clients)
        first_model, worked = partial(at_server.learner.first_model, task.model), Future()

        def work():
            gateway = next(iter(clients.values())).node.gateway
            try:
                worked.set_result(run_clients(clients, gateway, lambda: (1, 0), lambda c: list(map(clients.get, c))))
            except Exception as error:
                server.node.runtime.is_worth_awaiting = lambda client: False
                worked.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            finish = server.run(first_model)
        except Crash:
            finish = (server := new_server()).run(first_model)
        worked.result(60)
    return Scored(folder, task, finish, events, clients)
