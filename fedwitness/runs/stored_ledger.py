"""Reads a run's ledger, embedded or on Fabric, as a stream of verified blocks."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedwitness.chaincode.task_ids import series_of
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.embedded import storage
from fedwitness.ledger_gateway.embedded.blocks import ChainVerifier
from fedwitness.ledger_gateway.ledger import FABRIC_MANIFEST, CannotOpenLedger, VerifiedBlock

from ..errors import InputError
from ..extras import needing
from .folder import RunFolder


@dataclass(frozen=True)
class Scope:
    """A run's tasks on a Fabric channel: those that it names, and all other tasks and surveys of their series."""

    #: Any tasks that the run repairs, then its own.
    tasks: Sequence[str]

    def __contains__(self, task_id: object) -> bool:
        return isinstance(task_id, str) and series_of(task_id) in map(series_of, self.tasks)


def tasks_in_scope(folder: RunFolder) -> Scope | None:
    """Return the run's tasks on a Fabric channel, or None for an embedded ledger, all of which is the run's."""
    with _opening():
        if not _is_fabric(folder):
            return None
        from fedwitness.ledger_gateway.fabric.block_files import Manifest

        manifest = Manifest.read(folder.ledger)
        return Scope([*manifest.follows, manifest.task_id])


def block_reader(folder: RunFolder) -> Callable[[], Iterator[VerifiedBlock]]:
    """Return a function that yields the blocks that are new since its last call."""
    embedded, read = ChainVerifier(), 0
    with _opening():
        if is_fabric := _is_fabric(folder):
            from fedwitness.ledger_gateway.fabric import block_files
            from fedwitness.ledger_gateway.fabric.verification import chain

            manifest = block_files.Manifest.read(folder.ledger)
            exported = chain.verified_blocks(block_files.arriving_blocks(folder.ledger), manifest)

    def new_blocks() -> Iterator[VerifiedBlock]:
        nonlocal read
        with _opening():
            if not is_fabric:
                yield from storage.verified_blocks(folder.ledger, embedded)
                return
            for read in range(read + 1, block_files.height_of(folder.ledger) + 1):  # noqa: B007, B020
                yield next(exported)

    return new_blocks


def verified_blocks(folder: RunFolder, network: Path | None = None) -> Generator[VerifiedBlock, None, None]:
    """Yield the ledger's verified blocks: from the folder, or with `network` from that live channel."""
    with _opening():
        if not _is_fabric(folder):
            if network:
                raise InputError(f"{folder.path} is not a run on Fabric, so it has no live channel")
            yield from storage.verified_blocks(folder.ledger)
            return
        from fedwitness.ledger_gateway.fabric import block_files
        from fedwitness.ledger_gateway.fabric.verification import chain

        manifest = block_files.Manifest.read(folder.ledger)
        if network is None:
            yield from chain.verified_blocks(block_files.stored_blocks(folder.ledger), manifest)
        else:
            yield from channel_blocks(network, [*manifest.follows, manifest.task_id], manifest.chaincode)


def channel_blocks(
    network: Path, tasks: Sequence[str] = ("all",), chaincode: str | None = None
) -> Generator[VerifiedBlock, None, None]:
    """Yield the verified blocks of a live channel. Only their checkpoints depend on `tasks`, as in a `Scope`."""
    with _opening():
        from fedwitness.ledger_gateway.fabric.block_files import Manifest
        from fedwitness.ledger_gateway.fabric.verification import chain

        from .channels import connections_of, open_peers

        with open_peers(connection := connections_of(network)[0]) as peers:
            manifest = Manifest(
                chaincode=chaincode or connection.chaincode, task_id=tasks[-1], follows=list(tasks[:-1])
            )
            yield from chain.verified_blocks(peers.blocks_so_far(), manifest)


def channel_trust_roots(network: Path, task_ids: Iterable[str]) -> dict[str, str]:
    """Return the trust root that a checkpoint of each task has on a live channel."""
    with _opening():
        from fedwitness.ledger_gateway.fabric.block_files import Manifest

        from .channels import connections_of, open_peers

        with open_peers(connection := connections_of(network)[0]) as peers:
            first = next(peers.blocks_so_far())
    return {task: Manifest(chaincode=connection.chaincode, task_id=task).trust_root(first) for task in task_ids}


def holds_ledger(folder: RunFolder) -> bool:
    """Return whether the folder has a ledger of either kind."""
    return any((folder.ledger / name).exists() for name in (FABRIC_MANIFEST, storage.FILE_NAME))


def current_checkpoint(folder: RunFolder) -> Checkpoint:
    """Return a checkpoint of the ledger as it is now."""
    with _opening():
        if not _is_fabric(folder):
            return storage.take_checkpoint(folder.ledger)
        from fedwitness.ledger_gateway.fabric.block_files import take_checkpoint

        return take_checkpoint(folder.ledger)


def copy_blocks(source: RunFolder, target: RunFolder, kept: Checkpoint | None = None) -> None:
    """Copy the blocks that a ledger has now, unverified, and nothing else in its folder. Its writer may be running.

    Of a shared channel, it leaves out all transactions that an audit of the run does not need. If `kept` is a
    checkpoint of format 1, that needs whole blocks from the run's first record to its own last block.
    """
    with _opening():
        if not _is_fabric(source):
            storage.copy_ledger(source.ledger, target.ledger)
            return
        from fedwitness.ledger_gateway.fabric import block_files, redaction

        manifest = block_files.Manifest.read(source.ledger)
        subject, has_begun, has_gaps = manifest.subject, False, False
        for number, block in enumerate(block_files.stored_blocks(source.ledger)):
            has_begun = has_begun or subject.has_record_in(block)
            stays_whole = has_begun and kept and kept.format == 1 and number < kept.height
            shown = block if stays_whole else redaction.redacted(block, number, subject)
            block_files.write_block(target.ledger, number, shown, manifest)
            has_gaps |= shown is not block
        if has_gaps:
            manifest.model_copy(update={"format": block_files.PARTIAL_FORMAT}).write(target.ledger)


def shows_others(folder: RunFolder) -> bool:
    """Return whether an export of a channel holds a transaction that the audit of its tasks does not need."""
    with _opening():
        from fedwitness.ledger_gateway.fabric import block_files, redaction

        subject, blocks = block_files.Manifest.read(folder.ledger).subject, block_files.stored_blocks(folder.ledger)
        return not all(redaction.is_partial(block) or all(subject.needed(block)) for block in blocks)


def _is_fabric(folder: RunFolder) -> bool:
    _require_readable(folder.ledger)
    is_fabric = (folder.ledger / FABRIC_MANIFEST).is_file()
    if is_fabric:
        _require_readable(folder.ledger / "blocks")
    if is_fabric and (folder.ledger / storage.FILE_NAME).exists():
        raise CannotOpenLedger(f"{folder.ledger} holds both an embedded ledger and an export from Fabric")
    return is_fabric


def _require_readable(folder: Path) -> None:
    """Raise if the folder is unreadable. `glob` would take it for an empty one, which looks like lost blocks."""
    try:
        with os.scandir(folder) as entries:
            for entry in islice(entries, 1):
                entry.stat(follow_symlinks=False)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise CannotOpenLedger(f"cannot read {folder}: {error.strerror}") from None


@contextmanager
def _opening() -> Iterator[None]:
    try:
        with needing("fabric"):
            yield
    except CannotOpenLedger as error:
        raise InputError(str(error)) from None
