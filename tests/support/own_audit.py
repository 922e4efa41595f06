"""A silo's own audit in this process, with a real gateway and a real server's files on loopback, over TLS."""

import json
from contextlib import ExitStack, closing, contextmanager

from fedwitness.deployment.config import CONFIGS
from fedwitness.deployment.connections import exchange_of
from fedwitness.deployment.ledger_copy import block_feed
from fedwitness.deployment.own_audit import OwnAudit
from fedwitness.deployment.public_files import ServerLedger
from fedwitness.deployment.status import Status
from fedwitness.fl_nodes.exchange.routes import Holder, Remote, only
from fedwitness.ledger_gateway.client import Gateway, GatewayClient
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.runs.folder import RunFolder
from tests.support.running import write


class Hosts:
    """Serves the ledger/ and the nodes/server of `folder`, as a gateway and a server that share it would."""

    def __init__(self, folder, ledger, consortium, series="task"):
        self.folder, self.ledger, self.consortium, self.series = folder, ledger, consortium, series
        self._stack = ExitStack()

    def __enter__(self):
        consortium, enter = self.consortium, self._stack.enter_context
        config, listener = self.config("server", self.folder), listen_on_loopback()
        self.feed = block_feed(RunFolder(self.folder), self.ledger, self.series)
        enter(gateway_server(listener, self.ledger, consortium.gateway, consortium.roots, feed=self.feed))
        self._gateway = Gateway(
            address_of(listener), consortium.gateway.identity.public_key, self.ledger.ledger_id, consortium.roots
        )
        self.files = enter(ServerLedger(config, self.connect(consortium.server), self.series, Status(config)))
        self.exchange, listener = exchange_of(config, consortium.roots, 10), listen_on_loopback()
        holder = Holder(consortium.server, lambda *_: None, self.files.answer)
        enter(self.exchange.server(listener, only("server"), {"server": holder}))
        self.server = Remote("server", consortium.server.identity.public_key, address_of(listener))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def connect(self, signer):
        return GatewayClient(self._gateway, signer, self._stack.enter_context(closing(Connections())))

    def config(self, name, folder):
        keys = {"name": name, "address": "127.0.0.1:1", "gateway": "127.0.0.1:2", "data": "mnist-sample"}
        file = write(folder / f"{name}.yaml", json.dumps(keys | {"folder": str(folder)}))
        config = CONFIGS["server" if name == "server" else "client"].read(file)
        config.own_state.mkdir(parents=True, exist_ok=True)
        return config

    @contextmanager
    def silo(self, folder, name="client-0"):
        config, gateway = self.config(name, folder), self.connect(self.consortium.clients[name])
        with OwnAudit(config, gateway, self.series, Status(config), self.exchange, [self.server]) as audit:
            yield audit

    def audit_all(self, folder, name="client-0"):
        with self.silo(folder, name) as audit:
            audit.catch_up()
