"""What a deployed server keeps from one task to the next: its key, its listener and its way to the ledger."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.task_ids import nth_task
from fedwitness.fl_nodes.exchange.routes import Body, Exchange, Holder, only
from fedwitness.network.consortium import SERVER

from ..scenarios.rule_checks import check_new_task
from .calls import NUMBER_BYTES, TASK
from .config import ServerConfig
from .connections import RetryingGatewayClient, connect_to_gateway
from .key_changes import record_key_changes
from .membership import Registry
from .owner import Owner
from .public_files import ServerLedger
from .server_attacks import ServerAttacks
from .status import Status, own_listener
from .succession import Succession
from .task_folder import TaskFolder


class ServerRole:
    """A deployed server. Creating one opens its ports."""

    #: How often it asks the ledger for withdrawals.
    POLL_SECONDS = 0.5

    def __init__(
        self, config: ServerConfig, folder: TaskFolder, status: Status, attacks: ServerAttacks | None, stack: ExitStack
    ) -> None:
        self.config, self.folder, self.status, self.attacks = config, folder, status, attacks
        self._listener, self.owner = own_listener(config), Owner(config)
        self._registry: Registry | None = None
        self._is_serving, self._stack = False, stack
        self._ledger: ServerLedger | None = None
        self.owner.require_in_date()
        self.succession = Succession(config, self.owner, lambda: self.gateway)
        status.serve_health()
        status.log(f"it owns {self.owner.task_id}, with the fingerprint {self.owner.fingerprint}")

    @property
    def task_id(self) -> str:
        return nth_task(self.owner.task_id, self.folder.number)

    @cached_property
    def gateway(self) -> RetryingGatewayClient:
        """The way to the ledger. The first use waits for the gateway, and starts to copy its blocks."""
        gateway = connect_to_gateway(self.config, self.owner.signer, self.owner.roots, self.status)
        self._ledger = self._stack.enter_context(ServerLedger(self.config, gateway, self.owner.task_id, self.status))
        return gateway

    def copy_ledger(self) -> None:
        """Wait until its folder has all blocks so far."""
        if self._ledger:
            self._ledger.catch_up()

    def serve(self, registry: Registry, exchange: Exchange) -> None:
        """Have this registry answer the clients from now on."""
        self._registry = registry
        if not self._is_serving:
            holder, self._is_serving = Holder(self.owner.signer, self._file_for, self._answer), True
            exchange.server(self._listener, only(SERVER), {SERVER: holder}).start()

    def keep_up(self, finished: str) -> None:
        """Between two tasks, put new changes of keys and the server's own address on the record of the last."""
        view = self.succession.view(finished)
        record_key_changes(self.owner.keys, view, self.gateway, self.status.log)
        view.give_address(self.gateway, self.config.address)

    def go_on(self) -> None:
        """Put the finished task's files away, and read the config for the next."""
        self.read_config()
        self._registry = None
        self.status.set_state("starting")  # Or a client that calls early is told that the next task has ended.
        self.folder.advance(self.folder.number + 1)

    def read_config(self) -> None:
        """Read the config again, for a task that has not begun."""
        self.config = self.config.read_again()
        check_new_task(self.config.scenario())

    def _file_for(self, sha256: str, caller: Identity) -> Path | None:
        return registry.file_for(sha256, caller) if (registry := self._registry) else None

    def _answer(self, path: str, caller: Identity) -> Body | None:
        if path == TASK:
            return NUMBER_BYTES, iter([self.folder.number.to_bytes(NUMBER_BYTES)])
        if self._ledger and (public := self._ledger.answer(path, caller)):
            return public
        return registry.answer(path, caller) if (registry := self._registry) else None
