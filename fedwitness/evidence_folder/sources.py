"""Finds the folders that evidence is written from, and refuses two that do not belong together."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fedwitness.chaincode import records

from ..errors import InputError
from ..runs.evidence_manifest import Manifest
from ..runs.folder import PathLike, RunFolder
from .selection import Selection


def source_folders(run: PathLike, ledger: PathLike | None) -> tuple[RunFolder, RunFolder]:
    """Return the folder with the models, and the one with the ledger."""
    source = RunFolder(Path(run).expanduser())
    if ledger is None:
        if source.nodes.is_dir() and not source.ledger.is_dir():
            raise InputError(f"{source.path} holds no ledger/. Name the gateway's folder with --ledger.")
        return source, RunFolder.existing(run)
    if not source.nodes.is_dir():
        raise InputError(f"{source.path} holds no nodes/. With --ledger, RUN is the server's folder.")
    ledger_source = RunFolder(Path(ledger).expanduser())
    if not ledger_source.ledger.is_dir():
        raise InputError(f"--ledger: {ledger_source.path} holds no ledger/. Name the gateway's folder.")
    return source, ledger_source


def require_servers_folder(source: RunFolder, ledger: RunFolder, selection: Selection, found: Collection[str]) -> None:
    """Raise `InputError` unless `source` is the folder of this ledger's server. `found` are the digests that it has."""
    own = _own_tasks(source)
    if own and selection.tasks.keys().isdisjoint(own):
        raise InputError(
            f"{source.path} belongs to the task {own[-1]}, but the ledger in {ledger.path} is that of "
            f"{', '.join(selection.tasks)}. Name the server's folder and the gateway's of one task."
        )
    servers = {task.node_id for task in selection.tasks.values()}
    if not (own or any((source.nodes / server).is_dir() for server in servers)):
        raise InputError(
            f"{source.path} is not the server's folder: it has no nodes/{min(servers)}. "
            "With --ledger, RUN is the server's folder, and not a client's."
        )
    # Tasks with the same seed share their first model, so only a later one shows that an unnamed folder is this task's.
    later = {file.sha256 for file in selection.files.values() if file.kind == "global-model" and file.round_id != 1}
    if selection.files and not found:
        raise InputError(f"{source.path} has no file that the ledger in {ledger.path} names")
    if later and not own and later.isdisjoint(found):
        raise InputError(
            f"{source.path} has none of the trained models that the ledger in {ledger.path} names. "
            "Name the server's folder and the gateway's of one task."
        )


def _own_tasks(source: RunFolder) -> list[str]:
    """Return the ids of the tasks that a deployed server's folder or an evidence folder names as its own, if any."""
    with suppress(OSError, ValidationError):  # A copy of the server's folder may well lack private/.
        return [records.Task.model_validate_json(source.deployed_task.read_bytes()).task_id]
    return manifest.tasks if (manifest := Manifest.of(source)) else []
