"""Puts the owner's changes of keys on the ledger while the server is not running, so that they count at once."""

from contextlib import closing

from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import Gateway, GatewayError
from fedwitness.ledger_gateway.transport.calling import Connections

from ..runs.locks import write_lock
from .config import ServerConfig
from .connections import CheckingGatewayClient
from .key_changes import record_key_changes
from .ledger_pin import LedgerPin
from .owner import Owner
from .server_finder import latest_task

_LATER = "The server puts that on the ledger when it is started"


def record_if_stopped(config: ServerConfig) -> str:
    """Write the changes in the latest task, unless the server runs and so does it. Returns a sentence on that."""
    owner = Owner(config)
    with write_lock(config.own_state) as lock, closing(Connections()) as connections:
        if lock is None:
            return "The running server puts that on the ledger."
        if not (config.own_state / "ledger").exists():
            return f"{_LATER}."

        def connect(ledger_id: str) -> CheckingGatewayClient:
            gateway = Gateway(config.gateway, None, ledger_id, owner.roots)
            return CheckingGatewayClient(gateway, owner.signer, owner.keys.is_retired, connections)

        try:
            (pin := LedgerPin(config.own_state, connect(""))).require_same_ledger()
            if not (task_id := latest_task(gateway := connect(pin.ledger_id), owner.task_id)):
                return f"{_LATER}."
            view = TaskView(gateway, task_id, owner.signer.identity.public_key)
            record_key_changes(owner.keys, view, gateway, lambda line: None)
        except (GatewayError, Refusal) as error:
            return f"It is not on the ledger yet, so the gateways do not know of it ({error}). {_LATER}."
        return f"That is on the ledger, in {task_id}."
