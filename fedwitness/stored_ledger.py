"""A run's ledger, of either kind, as one stream of verified blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.embedded import storage
from fedwitness.ledger_gateway.ledger import FABRIC_MANIFEST, CannotOpenLedger, VerifiedBlock

from .errors import InputError
from .extras import needing
from .run_folder import RunFolder


def task_in_scope(folder: RunFolder) -> str | None:
    """On a channel, the run's own task. An embedded ledger is the run's as a whole."""
    with _opening():
        if not _is_fabric(folder):
            return None
        from fedwitness.ledger_gateway.fabric.block_files import Manifest

        return Manifest.read(folder.ledger).task_id


def verified_blocks(folder: RunFolder, network: Path | None = None) -> Iterator[VerifiedBlock]:
    """With `network`, the blocks come from that live channel, not from the folder."""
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
            return
        from .channels import connections_of, first_contact

        with first_contact(connections_of(network)[0]) as peers:
            yield from chain.verified_blocks(peers.blocks_so_far(), manifest)


def current_checkpoint(folder: RunFolder) -> Checkpoint:
    with _opening():
        if not _is_fabric(folder):
            return storage.take_checkpoint(folder.ledger)
        from fedwitness.ledger_gateway.fabric.block_files import take_checkpoint

        return take_checkpoint(folder.ledger)


def _is_fabric(folder: RunFolder) -> bool:
    is_fabric = (folder.ledger / FABRIC_MANIFEST).is_file()
    if is_fabric and (folder.ledger / storage.FILE_NAME).exists():
        raise CannotOpenLedger(f"{folder.ledger} holds both an embedded ledger and an export from Fabric")
    return is_fabric


@contextmanager
def _opening() -> Iterator[None]:
    try:
        with needing("fabric"):
            yield
    except CannotOpenLedger as error:
        raise InputError(str(error)) from None
