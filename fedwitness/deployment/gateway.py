"""Runs `fedwitness serve gateway`, which serves the ledger for one consortium's tasks."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from fedwitness.chaincode.envelope import Envelope, Identity, Transaction, open_envelope
from fedwitness.chaincode.records import Finish, GlobalModel, Phase, Task
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.task_ids import series_of
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.ledger import BrokenChain, CannotOpenLedger, Ledger, Receipt
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.world_state import KeyValues

from ..auditing.continuity import advance_checkpoint, require_uncut, require_uncut_channel
from ..errors import BadSetting, DamagedLedger, InputError
from ..extras import needing
from ..runs.folder import RunFolder
from .admission import Enrolment
from .config import GatewayConfig
from .enrolment import Admission
from .ledger_copy import block_feed
from .private_files import reading
from .retired_keys import RetiredKeys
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
            retired = RetiredKeys(ledger, admission.task_id, admission.server_key)
            guarded = _ConsortiumLedger(ledger, admission, status, retired)

            def watch_own_key() -> None:
                if signer.identity.public_key in retired and not application.wants_new_key:
                    raise InputError(f"the owner has retired the key of {config.name}, so no node uses it any more.")

            watch_own_key()
            feed = block_feed(config.home, guarded, admission.task_id)
            with gateway_server(listener, guarded, signer, admission.roots, feed=feed):
                status.set_state("serving", f"The ledger {ledger.ledger_id} is at {config.address}.")
                _keep_checkpoint_current(ledger, config.home, checkpoint, watch_own_key)
    finally:
        if is_open:
            advance_checkpoint(config.home)


def _keep_checkpoint_current(
    ledger: Ledger, home: RunFolder, checkpoint: Checkpoint, watch: Callable[[], None]
) -> NoReturn:
    """Advance checkpoint.json as blocks arrive, so that a gateway that is killed leaves a recent one."""
    due = 0.0
    while True:
        time.sleep(0.1)  # A signal that reaches another thread would not end a longer wait.
        watch()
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


class _ConsortiumLedger:
    """A ledger that logs each submission, and refuses all but those of the consortium's tasks and surveys.

    Otherwise any admitted node could create tasks, or take the next one's name before its owner does.
    """

    def __init__(self, ledger: Ledger, admission: Admission, status: Status, retired: RetiredKeys) -> None:
        self._ledger = ledger
        self._admission = admission
        self._status = status
        self._created: set[str] = set()
        self._retired = retired
        self.ledger_id = ledger.ledger_id
        self.is_remote = ledger.is_remote
        self.block_of = ledger.block_of
        self.wait_for_block = ledger.wait_for_block
        self.committed_after = ledger.committed_after

    @property
    def last_block(self) -> int:
        return self._ledger.last_block

    def evaluate(self, method: str, params: Any, caller: Identity) -> dict[str, Any]:
        """Answer a query. A silo with a new key still reads the tasks and surveys that list an earlier one."""
        self._require_not_retired(caller)
        try:
            return self._ledger.evaluate(method, params, caller)
        except Refusal as refusal:
            for earlier in self._retired.earlier_identities(caller) if refusal.reason == "not-a-member" else ():
                with suppress(Refusal):
                    return self._ledger.evaluate(method, params, earlier)
            raise

    def submit(self, envelope: Envelope, private: Any = None) -> Receipt:
        transaction = open_envelope(envelope, self.ledger_id)
        record = transaction.record
        round_id = getattr(record, "round_id", 0)
        phase = f" ({record.phase})" if isinstance(record, Phase) else ""
        what = f"{envelope['method']}{phase} of {record.node_id}{f' in round {round_id}' if round_id else ''}"
        try:
            self._require_not_retired(transaction.signer)
            self._require_allowed(transaction)
            receipt = self._ledger.submit(envelope, private)
        except Refusal as refusal:
            self._status.log(f"refused {what}: {refusal}")
            self._status.metrics.count_transaction(envelope["method"], None)
            raise
        self._status.metrics.count_transaction(envelope["method"], receipt.block)
        if record.task_id not in self._created:
            self._created.add(record.task_id)
            self._status.set_task(record.task_id)
        # The final model and the finish bear a number that is no round.
        if not (isinstance(record, Finish) or (isinstance(record, GlobalModel) and not record.cohort)):
            self._status.round_id = max(self._status.round_id, round_id)
        self._status.log(f"block {receipt.block}: {what}")
        return receipt

    def _require_not_retired(self, node: Identity) -> None:
        if node.public_key in self._retired:
            raise Refusal("retired-key", f"the owner has retired this key of {node.node_id!r}")

    def _require_allowed(self, transaction: Transaction) -> None:
        """Require an id of the consortium's series, under which the owner has written first."""
        task_id, series = transaction.record.task_id, self._admission.task_id
        if series_of(task_id) != series:
            raise Refusal("no-task", f"this gateway serves only {series}")
        if transaction.signer.public_key == self._admission.server_key:
            return
        if isinstance(transaction.record, Task):
            raise Refusal("not-the-owner", f"only its owner creates {task_id}")
        if task_id not in self._created:
            try:
                self._ledger.evaluate("nodeGet", {"task_id": task_id, "node_id": "none"}, transaction.signer)
            except Refusal as refusal:
                if refusal.reason == "no-task":
                    raise Refusal("no-task", f"there is no task {task_id}, and only its owner creates it") from None
