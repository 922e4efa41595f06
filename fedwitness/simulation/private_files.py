"""Checks the files in a run's private/ against its ledger, before a resume or a repair. It changes none."""

import hashlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import Roster
from fedwitness.chaincode.state import TaskState
from fedwitness.fl_nodes.events import RoundScored
from fedwitness.ledger_gateway.embedded import storage
from fedwitness.ledger_gateway.embedded.blocks import ChainVerifier
from fedwitness.ledger_gateway.identity import Signer, has_issued
from fedwitness.ledger_gateway.ledger import BrokenChain, CannotOpenLedger, VerifiedBlock
from fedwitness.ledger_gateway.world_state import Draft, KeyValues
from fedwitness.network.consortium import SERVER, embedded_key_files, writer_file

from ..errors import InputError
from ..runs.events import RunStarted
from ..runs.folder import RunFolder
from ..runs.journal import first_damaged_line, read_events
from ..runs.repair import Repair
from ..runs.results import read_metrics
from ..runs.stored_ledger import tasks_in_scope, verified_blocks
from ..scenarios.schema import Scenario


def require_private_files(folder: RunFolder, scenario: Scenario, blocks: Iterable[VerifiedBlock]) -> None:
    """Raise `InputError` unless the run has the keys, journal, addresses and secret that go with its ledger."""
    repair = Repair.of(folder)
    if is_embedded := tasks_in_scope(folder) is None:
        storage.recover(folder.ledger)
    require_keys(folder, scenario)
    _require_journal(folder, repair.parent.round_id if repair else 0)
    if (scenario.attacks or scenario.defenses or scenario.metrics) and not folder.memory.is_dir():
        raise _damaged(folder.memory, "it is not a folder")
    task, joins = None, []
    for record in _records(folder, blocks):
        if isinstance(record, records.Task) and record.parent == (repair and repair.parent):
            task = record
        elif isinstance(record, records.Join) and task and record.task_id == task.task_id:
            joins.append(record)
    if is_embedded:
        _require_addresses(folder.addresses, joins)
    if task and task.secret_sha256:
        secret = folder.secret.read_bytes().strip() if folder.secret.is_file() else b""
        if hashlib.sha256(secret).hexdigest() != task.secret_sha256:
            raise _damaged(folder.secret, "it is not the secret that the task declares")


def require_keys(folder: RunFolder, scenario: Scenario) -> None:
    """Raise `InputError` unless every key is there, and is the one that the ledger knows."""
    if not folder.keys.is_dir():
        raise _damaged(folder.keys, "it is not a folder")
    stored = _records(folder, verified_blocks(folder))
    task = next((record for record in stored if isinstance(record, records.Task)), None)
    clients = scenario.client_ids  # Their order decides their organisations.
    if task and set(members := [member.node_id for member in task.members]) != set(clients):
        clients = members  # The scenario was edited, which a later check reports.
    pinned, chain = Roster(task).pinned_keys if task else {}, ChainVerifier()
    if tasks_in_scope(folder) is None:
        files = embedded_key_files(folder.keys, clients)
        with suppress(BrokenChain, CannotOpenLedger):
            next(storage.verified_blocks(folder.ledger, chain))
    else:  # The network has the authorities, and names the organisations.
        found = {file.stem: file for file in folder.keys.glob("*/*.pem")}
        files = [found.get(node_id, folder.keys / "*" / f"{node_id}.pem") for node_id in (SERVER, *clients)]
        files += [organisation / "gateway.pem" for organisation in folder.keys.glob("*/")]
    for file in files:
        identity = _signer(file).identity
        is_own = identity.node_id == file.stem and pinned.get(file.stem) in (None, identity.public_key)
        if is_own and chain.height:
            is_own = any(has_issued(root, identity.certificate) for root in chain.roots.certificates) and (
                file != writer_file(folder.keys) or identity.public_key == chain.writer.public_key
            )
        if not is_own:
            raise _damaged(file, f"it is not the key that the ledger knows for {file.stem}")


def _signer(file: Path) -> Signer:
    try:
        signer = Signer(file)
        signer.sign(b"")  # The key is read only when it is first used.
    except OSError as error:
        raise _damaged(file, str(error.strerror)) from None
    except (ValueError, TypeError, UnsupportedAlgorithm, Refusal):
        raise _damaged(file, "it does not hold a key with its certificate") from None
    return signer


def _records(folder: RunFolder, blocks: Iterable[VerifiedBlock]) -> Iterator[records.Record]:
    """Yield the run's records up to the first damage to the ledger, which is reported when the ledger is opened."""
    tasks = tasks_in_scope(folder)
    with suppress(BrokenChain):
        for block in blocks:
            yield from (one.record for one in block.transactions if tasks is None or one.record.task_id in tasks)


def _require_journal(folder: RunFolder, first_round: int) -> None:
    if line := first_damaged_line(folder.journal):
        raise _damaged(folder.journal, f"line {line} is not an event")
    if folder.metrics.exists() and not read_events(folder.journal, RunStarted):
        raise _damaged(folder.journal, "it lacks the start of the run")
    scored = {event.round for event in read_events(folder.journal, RoundScored)}
    if missing := [number for number in read_metrics(folder) if number >= first_round and number not in scored]:
        raise _damaged(folder.journal, f"it lacks round {missing[0]}, which {folder.metrics.name} has")


def _require_addresses(file: Path, joins: list[records.Join]) -> None:
    # On a copy, since SQLite repairs a file, and drops its log, merely by opening it.
    with tempfile.TemporaryDirectory() as scratch:
        log = file.with_name(f"{file.name}-wal")
        for part in filter(Path.is_file, (file, log)):
            shutil.copyfile(part, Path(scratch, part.name))
        or_log = f", or {log.name} beside it is damaged" if log.exists() else ""
        try:
            with closing(KeyValues(Path(scratch, file.name))) as stored:
                for join in joins:
                    address = TaskState(Draft(stored, stored), join.task_id).get_address(join.node_id)
                    if records.digest_of(address) != join.address_sha256:
                        raise _damaged(file, f"it lacks the address that {join.node_id} joined with{or_log}")
        except (sqlite3.DatabaseError, ValueError) as error:
            raise _damaged(file, f"{error}{or_log}") from None


def _damaged(path: Path, problem: str) -> InputError:
    state = f"is damaged: {problem}" if path.exists() else "is missing"
    return InputError(
        f"{path} {state}. The run cannot go on without it, and is left as it was. "
        "Put it back from a backup, or run the scenario anew."
    )
