"""Checks that a stopped run's folder can be resumed. `private_files` checks its keys and journal."""

import os
from collections.abc import Iterable, Iterator

from fedwitness.fl_nodes.nodes.state import StateLost, kept_through
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock

from ..auditing.continuity import require_uncut
from ..errors import DamagedLedger, InputError
from ..runs.entries import replay, sound
from ..runs.folder import RunFolder
from ..runs.results import read_metrics
from ..runs.stored_ledger import tasks_in_scope, verified_blocks
from ..runs.timeline import Timeline


class BlocksVerifiedOnce:
    """Iterates as `verified_blocks` does, any number of times. It keeps the blocks until it is cleared."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._blocks: list[VerifiedBlock] = []
        self._damage: BrokenChain | None = None

    def __iter__(self) -> Iterator[VerifiedBlock]:
        if not (self._blocks or self._damage):
            try:
                for block in verified_blocks(self._folder):
                    self._blocks.append(block)
            except BrokenChain as damage:
                self._damage = damage
        yield from self._blocks
        if self._damage:
            raise self._damage

    def clear(self) -> None:
        self._blocks, self._damage = [], None


def require_resumable(folder: RunFolder) -> None:
    """Raise `InputError` if the folder lacks the ledger, journal or stored state that its rounds so far need."""
    if not folder.ledger.exists():
        has_trained = folder.checkpoint.exists() or (folder.nodes.exists() and not folder.repair.exists())
        others = (path for path in folder.path.iterdir() if path not in (folder.scenario, folder.repair))
        if has_trained or (any(others) and not folder.private.exists()):
            raise InputError(f"{folder.path} holds no ledger/ to go on from. If it was moved, put it back.")
    elif not os.access(folder.journal, os.W_OK):
        raise InputError(
            f"{folder.path} cannot go on, as {folder.journal} is missing or is not yours. "
            "A run of an earlier release has none. Run its scenario.yaml anew, or put the file back from a backup."
        )
    try:
        kept_through(folder.memory, max(read_metrics(folder), default=0))
    except StateLost as error:
        raise InputError(f"{folder.path} cannot go on, since {error}") from None


def require_whole_ledger(folder: RunFolder, closed_rounds: int, blocks: Iterable[VerifiedBlock]) -> None:
    """Raise `InputError` if the ledger's tail was cut, since resuming would overwrite the checkpoint that shows it.

    A killed run has no current checkpoint, so the ledger must also have the `closed_rounds` of the journal.
    """
    try:
        require_uncut(folder, blocks)
        # An export from Fabric may lag behind the journal.
        is_embedded = folder.ledger.exists() and tasks_in_scope(folder) is None
        if closed_rounds and is_embedded and (found := _closed_rounds(folder, blocks)) < closed_rounds:
            raise DamagedLedger(f"It closed {closed_rounds} rounds and the ledger has {found}: its tail was cut.")
    except DamagedLedger as error:
        raise InputError(f"{folder.path} cannot go on. {error}") from None


def _closed_rounds(folder: RunFolder, blocks: Iterable[VerifiedBlock]) -> int:
    timeline = Timeline(folder)
    for entry in sound(replay(blocks, None), folder):
        timeline.see(entry)
    return timeline.closed
