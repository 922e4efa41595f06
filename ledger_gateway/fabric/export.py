"""Copies a channel's blocks into a folder as they are committed."""

import threading
from pathlib import Path

from ..ledger import LedgerUnavailable, appearing_whole
from .block_files import Manifest, block_path
from .connection import Connection
from .messages import Message, packed
from .peers import PATIENCE_SECONDS, Peers


class BlockExport:
    """At any moment the folder holds the blocks from 0 to some number, so a crash leaves a ledger."""

    def __init__(self, connection: Connection, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._peers = Peers(connection)
        self._last = -1
        self._failure: OSError | None = None
        self._changed = threading.Condition()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    def wait_for(self, number: int) -> None:
        """Waits for as long as blocks keep coming."""
        with self._changed:
            while self._last < number:
                if self._failure:
                    raise self._failure
                if not self._changed.wait(PATIENCE_SECONDS):
                    raise LedgerUnavailable(f"no peer delivered block {self._last + 1} for the export")

    def close(self) -> None:
        self._peers.close()
        self._follower.join()

    def _follow(self) -> None:
        try:
            self._peers.follow_blocks(self._store)
        except OSError as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _store(self, block: Message) -> None:
        number = block.header.number
        if block_path(self._folder, number).exists():
            pass  # From before a restart.
        elif number == 0:
            with appearing_whole(self._folder) as folder:
                self._manifest.write(folder)
                block_path(folder, 0).parent.mkdir()
                block_path(folder, 0).write_bytes(packed(block))
        else:
            draft = self._folder / ".block.part"
            draft.write_bytes(packed(block))
            draft.replace(block_path(self._folder, number))
        with self._changed:
            self._last = number
            self._changed.notify_all()
