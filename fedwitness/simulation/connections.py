"""Connects a simulated node to its gateway and to the other nodes."""

import socket
from collections.abc import Mapping
from functools import cache, partial
from typing import TypeVar

from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.exchange.routes import Exchange, Holder
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.exchange.transfers import MAX_OPEN
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.runtime import Runtime
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import REPLY_SECONDS, Gateway, GatewayClient
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.connection_limiter import MAX_CONNECTIONS
from fedwitness.ledger_gateway.transport.open_files import share_of_files
from fedwitness.network.consortium import SERVER

from ..scenarios.schema import Scenario
from .heartbeats import Heartbeats
from .ledgers import RunLedger
from .node_network import NodeNetwork

# A client gives up on a silent gateway after round_timeout, but never sooner than this.
LEAST_GATEWAY_TIMEOUT = 20.0

Process = TypeVar("Process", bound=Runtime)


def gateway_names(ledger: RunLedger) -> list[str]:
    return [f"gateway-{n + 1}" for n in range(ledger.gateways)]


class Connector:
    """Made before the processes fork, once `network` has every listener. Each process opens its own connections.

    `may_stall` says whether an attack or a slow link can hold transfers up.
    """

    def __init__(
        self,
        scenario: Scenario,
        ledger: RunLedger,
        network: NodeNetwork,
        heartbeats: Heartbeats,
        workers: int,
        may_stall: bool,
        emit: Emit,
    ) -> None:
        self._scenario = scenario
        self._ledger = ledger
        self._consortium = consortium = ledger.consortium
        self._network = network
        self._heartbeats = heartbeats
        self._workers = workers
        self._may_stall = may_stall
        self._pools = cache(self._new_pools)
        self._emit = emit
        self._gateways = {
            name: Gateway(network.address(name), signer.identity.public_key, ledger.ledger_id, consortium.roots)
            for name, signer in zip(gateway_names(ledger), consortium.gateways, strict=False)
        }

    def node(self, signer: Signer, store: ModelStore, runtime: Process) -> Node[Process]:
        exchange, _ = self._pools(signer.node_id == SERVER)
        gateway, address_of = self.gateway(signer), self._network.address
        return Node(gateway, exchange, address_of(signer.node_id), store, self._emit, runtime, peer_address=address_of)

    def gateway(self, signer: Signer, *, for_process: bool = False) -> GatewayClient:
        """With `for_process`, it serves a whole process, which only borrows the identity. No attack is shown it."""
        node_id, names = signer.node_id, list(self._gateways)
        name = names[self._consortium.homes[node_id] if len(names) > 1 else 0]
        dial = partial(self._network.dial_gateway, None if for_process else node_id, name)
        in_a_round = min(max(self._scenario.server.round_timeout, LEAST_GATEWAY_TIMEOUT), REPLY_SECONDS)
        timeout = REPLY_SECONDS if for_process or node_id == SERVER else in_a_round
        (_, connections), before_signing = self._pools(node_id == SERVER), self._heartbeats.await_launcher
        return GatewayClient(self._gateways[name], signer, connections, dial, timeout, before_signing)

    def view(self, gateway: GatewayClient) -> TaskView:
        """Wait for the run's task."""
        return TaskView(gateway, self._ledger.task_id, self._consortium.server.identity.public_key)

    def serve(self, listener: socket.socket, holders: Mapping[str, Holder]) -> None:
        exchange, _ = self._pools(SERVER in holders)
        exchange.server(listener, partial(self._network.admit, next(iter(holders))), holders).start()

    def _new_pools(self, is_server: bool) -> tuple[Exchange, Connections]:
        """Return this process's exchange and its pool for gateways, sized by the limit on open files."""
        callers = 2 if is_server else max(2, self._workers)
        # What all callers keep and use must fit one listener, or that would close an honest connection.
        most = MAX_CONNECTIONS // (2 * callers)
        if self._may_stall:
            # Many transfers may be open at once, and the relay has two files for each connection, kept or in use.
            kept = in_use = share_of_files(1 / (4 * (self._workers + 1)), most)
            to_nodes = to_gateways = Connections(kept)
        else:
            kept, in_use = share_of_files(8 / (15 * callers), most), share_of_files(1 / (20 * callers), most)
            to_nodes, to_gateways = Connections(kept), Connections(kept)
        tls, timeout, dial = self._scenario.network.tls, self._scenario.server.fetch_timeout, self._network.dial
        return Exchange(self._consortium.roots, tls, dial, to_nodes, timeout, min(in_use, MAX_OPEN)), to_gateways
