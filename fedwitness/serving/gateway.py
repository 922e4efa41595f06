"""`fedwitness serve gateway`: the ledger, for one task."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedwitness.chaincode.envelope import Envelope, open_envelope
from fedwitness.chaincode.records import Task
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.embedded.storage import recover
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.ledger import BrokenChain, CannotOpenLedger, Ledger, Receipt
from fedwitness.ledger_gateway.service import gateway_server

from ..errors import BadSetting, DamagedLedger
from ..extras import needing
from ..run_folder import write_json
from ..stored_ledger import current_checkpoint
from .applying import Application
from .config import GatewayConfig
from .papers import Admission
from .status import Status, own_listener


def serve_gateway(config: GatewayConfig, status: Status) -> None:
    """Until it is stopped."""
    if bool(config.ledger.network) != (config.ledger.name == "fabric"):
        raise BadSetting("ledger", "write `embedded`, or {name: fabric, network: FILE} with a connection file")
    if keys := config.ledger.model_dump(exclude_none=True).keys() - {"name", "network"}:
        raise BadSetting(f"ledger.{min(keys)}", "a gateway uses a network that is up already. Remove this key.")
    listener, application = own_listener(config), Application(config)
    status.answer_checks()
    signer, admission = application.await_admission(status)
    opening = _fabric(config, admission) if config.ledger.network else _embedded(config, signer, admission)
    is_open = False
    try:
        with opening as ledger:
            is_open, one_task = True, _OneTask(ledger, admission, status)
            with gateway_server(listener, one_task, signer, admission.roots):
                status.now("serving", f"The ledger {ledger.ledger_id} is at {config.address}.")
                while True:
                    time.sleep(0.1)  # A signal that reaches another thread would not end a longer wait.
    finally:
        if is_open:
            write_json(config.home.checkpoint, current_checkpoint(config.home).model_dump())


@contextmanager
def _embedded(config: GatewayConfig, signer: Signer, admission: Admission) -> Iterator[Ledger]:
    home = config.home
    if not home.ledger.exists():
        create_ledger(home.ledger, signer, admission.roots)
    recover(home.ledger)
    try:
        ledger = EmbeddedLedger(home.ledger, home.addresses, signer)
    except CannotOpenLedger as error:
        raise BadSetting("folder", str(error)) from None
    except (BrokenChain, Refusal) as error:
        raise DamagedLedger(f"the ledger in {home.path} is damaged: {error}. Audit it.") from None
    with closing(ledger):
        yield ledger


@contextmanager
def _fabric(config: GatewayConfig, admission: Admission) -> Iterator[Ledger]:
    with needing("fabric"):
        from fedwitness.ledger_gateway.fabric.block_files import Manifest

        from ..channels import connections_of
        from ..running.on_fabric import check_fabric_for, open_channel
    check_fabric_for(config.ledger, config.home)
    connection = connections_of(Path(config.ledger.network or ""))[0]
    manifest = Manifest(chaincode=connection.chaincode, task_id=admission.task_id)
    with open_channel([connection], None, config.home, manifest) as (ledger,):
        yield ledger


class _OneTask:
    """Any admitted node could create tasks, or take this one's name before its owner does."""

    def __init__(self, ledger: Ledger, admission: Admission, status: Status) -> None:
        self._ledger = ledger
        self._admission = admission
        self._status = status
        self.ledger_id = ledger.ledger_id
        self.evaluate = ledger.evaluate
        self.wait_for_block = ledger.wait_for_block
        self.committed_after = ledger.committed_after

    @property
    def last_block(self) -> int:
        return self._ledger.last_block

    def submit(self, envelope: Envelope, private: Any = None) -> Receipt:
        transaction, admission = open_envelope(envelope, self.ledger_id), self._admission
        record = transaction.record
        round_id = getattr(record, "round_id", 0)
        what = f"{envelope['method']} of {record.node_id}{f' in round {round_id}' if round_id else ''}"
        try:
            if record.task_id != admission.task_id:
                raise Refusal("no-task", f"this gateway serves only {admission.task_id}")
            if isinstance(record, Task) and transaction.signer.public_key != admission.server_key:
                raise Refusal("not-the-owner", f"only its owner creates {admission.task_id}")
            receipt = self._ledger.submit(envelope, private)
        except Refusal as refusal:
            self._status.log(f"refused {what}: {refusal}")
            raise
        self._status.round_id = max(self._status.round_id, round_id)
        self._status.log(f"block {receipt.block}: {what}")
        return receipt
