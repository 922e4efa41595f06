"""Runs one role from its config file, and locks its folder meanwhile."""

from typing import Any

from fedwitness.attacks.campaign import AttackFailed
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.defenses.base import RuleFailed
from fedwitness.fl_nodes.nodes.server import TrainingFailed
from fedwitness.fl_nodes.nodes.state import StateLost
from fedwitness.ledger_gateway.client import GatewayError
from fedwitness.ledger_gateway.ledger import LedgerUnavailable
from fedwitness.ledger_gateway.transport.open_files import raise_file_limit

from ..errors import BadSetting, InputError, RunFailed
from ..runs.folder import PathLike
from ..runs.locks import write_lock
from .client import serve_client
from .config import CONFIGS, blaming
from .gateway import serve_gateway
from .interceptor import serve_interceptor
from .server import serve_server
from .server_attacks import ServerAttacks
from .status import Status

_SERVE: dict[str, Any] = {
    "gateway": serve_gateway,
    "server": serve_server,
    "client": serve_client,
    "interceptor": serve_interceptor,
}


def serve(role: str, file: PathLike, attacks: PathLike | None = None) -> None:
    """Run the role until it ends. It leaves threads behind, so the process must end afterwards.

    `attacks` is a file of attacks for a server to run.
    """
    if attacks and role != "server":
        raise InputError(f"--attacks makes a server cheat. A deployed {role} does not take it.")
    options = {"attacks": ServerAttacks(attacks)} if attacks else {}
    raise_file_limit()
    with blaming(file):
        config = CONFIGS[role].read(file)
        config.make_home()
        with write_lock(config.own_state, 1.0) as lock:
            if lock is None:
                raise BadSetting("folder", f"{config.name} is running in {config.folder} already")
            try:
                _SERVE[role](config, Status(config), **options)
            except (AttackFailed, RuleFailed, TrainingFailed, StateLost, GatewayError, LedgerUnavailable) as error:
                raise RunFailed(str(error)) from None
            except Refusal as refusal:
                raise RunFailed(f"the ledger refused {config.name}: {refusal}") from None
