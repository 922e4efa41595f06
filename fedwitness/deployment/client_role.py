"""What a deployed client keeps from one task to the next: its key, its listener and its ways to the others."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.task_ids import nth_task
from fedwitness.fl_nodes.exchange.routes import Body, Holder, only
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from .admission import Enrolment
from .calls import NOT_SECURE, REMOVED, SUMS_TOO_FEW, TOO_LATE, ServerCalls
from .config import ClientConfig
from .connections import connect_to_gateway, exchange_of
from .floor import floor_error, require_floor
from .logging import describe_members, describe_protection
from .own_audit import OwnAudit
from .server_finder import ServerFinder
from .status import Status, own_listener
from .task_folder import MAX_TASKS, TaskFolder
from .withdrawal import withdrawn_mark

_CALL_SECONDS = 0.5
_RETRY_SECONDS = 2.0


class Withdrawn(Exception):
    """The silo's own operator has withdrawn it."""


class ClientRole:
    """A deployed client. Creating one opens its ports, and waits for its admission and its gateway."""

    def __init__(self, config: ClientConfig, status: Status, stack: ExitStack) -> None:
        self.status = status
        self._listener, application = own_listener(config), Enrolment(config)
        self.folder = TaskFolder(config)
        #: The number of the task that it is in, or waits for.
        self.number = self.folder.number
        self._holder: Holder | None = None
        status.serve_health()
        self.signer, self.admission = application.await_admission(status)
        self.gateway = connect_to_gateway(config, self.signer, self.admission.roots, status)
        self._servers = ServerFinder(self.admission, self.gateway)
        self._configure(config)
        self.audit = None
        if config.audit:
            audit = OwnAudit(config, self.gateway, self.admission.task_id, status, self.exchange, self._servers)
            self.audit = stack.enter_context(audit)

    @property
    def task_id(self) -> str:
        return nth_task(self.admission.task_id, self.number)

    def go_on(self) -> None:
        """Read the config again, for the next task."""
        self._configure(self.config.read_again())
        self.number += 1

    def require_not_withdrawn(self) -> None:
        if withdrawn_mark(self.config).exists():
            raise Withdrawn

    def await_task(self, meanwhile: Callable[[], None]) -> TaskView:
        """Call the server until this client is in its task. Raises `BadSetting` if that protects it too little."""
        config, status = self.config, self.status
        while not self._is_in_the_servers_task():
            if (answer := self.calls.here()) == REMOVED:
                raise Refusal("not-a-member", "the server says so")
            if answer == TOO_LATE:
                raise Refusal("finished", "the task ended before this client called")
            if answer in (NOT_SECURE, SUMS_TOO_FEW):
                raise floor_error(answer, config.floor)
            status.set_state(
                "awaiting the task", "" if answer else f"The server at {self._servers.likeliest.address} is away."
            )
            meanwhile()
            time.sleep(_CALL_SECONDS)
        # The server's answers only save waiting. What counts is the task that it signed.
        view = TaskView(self.gateway, self.task_id, self.admission.server_key)
        if self.number > 1 and not view.task.follows:
            raise Refusal("wrong-base", f"{self.task_id} does not say which task it follows, or who has withdrawn")
        try:
            require_floor(config, view, self.gateway)
        except BadSetting:
            self.calls.here()  # So that the server logs it.
            raise
        self.folder.advance(self.number)
        status.log(describe_protection(view.task))
        status.log(describe_members(view.roster.clients))
        return view

    def serve(self, holder: Holder) -> None:
        """Have this holder answer other nodes from now on."""
        is_serving, self._holder = self._holder is not None, holder
        if not is_serving:
            name, current = self.config.name, Holder(self.signer, self._file_for, self._answer)
            self.exchange.server(self._listener, only(name), {name: current}).start()

    def fetch(self, file: records.FileRef, what: str) -> Path:
        """Fetch a file that the task declares from the server, unless this client has done so before."""
        store = ModelStore(self.config.home.nodes, self.config.name)
        while not store.path(file.sha256).exists():
            self.status.set_state("awaiting the task", f"It fetches {what}, {file.size} bytes.")
            try:
                store.receive(file, SERVER, self.exchange.download_file(self.signer, self._servers.likeliest, file))
            except UnusableModel as error:
                self.status.log(f"{what} did not arrive: {error}. It keeps trying.")
                self.calls.task_number()  # It finds a server that has moved.
                time.sleep(_RETRY_SECONDS)
        return store.path(file.sha256)

    def _configure(self, config: ClientConfig) -> None:
        self.config = config
        self.exchange = exchange_of(config, self.admission.roots, config.fetch_timeout)
        self.calls = ServerCalls(self.exchange, self.signer, self._servers, config.floor)

    def _is_in_the_servers_task(self) -> bool:
        if withdrawn_mark(self.config).exists():
            self.calls.leaving()  # Before the first task, the ledger cannot tell the server.
            raise Withdrawn
        self.number = max(self.number, min(self.calls.task_number(), MAX_TASKS))
        self.status.set_task(self.task_id)
        try:
            self.gateway.call("nodeGet", task_id=self.task_id, node_id=SERVER)
        except Refusal as refusal:
            if refusal.reason not in ("no-task", "not-a-member"):
                raise
            return False
        return True

    def _file_for(self, sha256: str, caller: Identity) -> Path | None:
        return self._holder.file_for(sha256, caller) if self._holder else None

    def _answer(self, path: str, caller: Identity) -> Body | None:
        return self._holder.answer(path, caller) if self._holder else None
