"""Runs `fedwitness serve gateway`, which serves the ledger for one task."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from fedwitness.chaincode.envelope import Envelope, open_envelope
from fedwitness.chaincode.records import Phase, Task
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.ledger import BrokenChain, CannotOpenLedger, Ledger, Receipt
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.world_state import KeyValues

from ..auditing.continuity import advance_checkpoint, require_uncut, require_uncut_channel
from ..errors import BadSetting, DamagedLedger
from ..extras import needing
from ..runs.folder import RunFolder
from .admission import Enrolment
from .config import GatewayConfig
from .enrolment import Admission
from .private_files import reading
from .status import Status, own_listener


def serve_gateway(config: GatewayConfig, status: Status) -> None:
    """Get admitted, open the ledger, and serve it until the process is stopped."""
    if bool(config.ledger.network) != (config.ledger.name == "fabric"):
        raise BadSetting("ledger", "write `embedded`, or {name: fabric, network: FILE} with a connection file")
    if keys := config.ledger.model_dump(exclude_none=True).keys() - {"name", "network"}:
        raise BadSetting(f"ledger.{min(keys)}", "a gateway uses a network that is up already. Remove this key.")
    require_uncut(config.home)
    listener, application = own_listener(config), Enrolment(config)
    status.serve_health()
    signer, admission = application.await_admission(status)
    opening = _fabric(config, admission) if config.ledger.network else _embedded(config, signer, admission)
    is_open = False
    try:
        with opening as ledger:
            is_open, checkpoint = True, advance_checkpoint(config.home)
            with gateway_server(listener, _SingleTaskLedger(ledger, admission, status), signer, admission.roots):
                status.set_state("serving", f"The ledger {ledger.ledger_id} is at {config.address}.")
                _keep_checkpoint_current(ledger, config.home, checkpoint)
    finally:
        if is_open:
            advance_checkpoint(config.home)


def _keep_checkpoint_current(ledger: Ledger, home: RunFolder, checkpoint: Checkpoint) -> NoReturn:
    """Advance checkpoint.json as blocks arrive, so that a gateway that is killed leaves a recent one."""
    due = 0.0
    while True:
        time.sleep(0.1)  # A signal that reaches another thread would not end a longer wait.
        if ledger.last_block >= checkpoint.height and time.monotonic() >= due:
            started, checkpoint = time.thread_time(), advance_checkpoint(home)
            # Listing a long export takes time, and must not take more than a tenth of it.
            due = time.monotonic() + 10 * (time.thread_time() - started)


@contextmanager
def _embedded(config: GatewayConfig, signer: Signer, admission: Admission) -> Iterator[Ledger]:
    home = config.home
    if not home.ledger.exists():
        create_ledger(home.ledger, signer, admission.roots)
    with reading(home.addresses) as file:
        KeyValues(file).close()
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

        from ..experiment.channel import check_fabric_for, open_channel
        from ..runs.channels import connections_of
    check_fabric_for(config.ledger, config.home)
    require_uncut_channel(config.home, network := Path(config.ledger.network or ""))
    connection = connections_of(network)[0]
    manifest = Manifest(chaincode=connection.chaincode, task_id=admission.task_id)
    with open_channel([connection], None, config.home, manifest) as (ledger,):
        yield ledger


class _SingleTaskLedger:
    """A ledger that logs each submission, and refuses all but those of the admitted task.

    Otherwise any admitted node could create tasks, or take this one's name before its owner does.
    """

    def __init__(self, ledger: Ledger, admission: Admission, status: Status) -> None:
        self._ledger = ledger
        self._admission = admission
        self._status = status
        self.ledger_id = ledger.ledger_id
        self.is_remote = ledger.is_remote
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
        phase = f" ({record.phase})" if isinstance(record, Phase) else ""
        what = f"{envelope['method']}{phase} of {record.node_id}{f' in round {round_id}' if round_id else ''}"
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
