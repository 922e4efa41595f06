"""Copies a channel's blocks into a folder as they are committed."""

import threading
from pathlib import Path

from ..ledger import LedgerUnavailable
from .block_files import Manifest, block_path, write_block
from .connection import Connection
from .messages import Message
from .peers import RETRY_SECONDS, Peers


class BlockExport:
    """Exports blocks in the background. The folder always holds blocks 0 to n, so a crash leaves a valid ledger."""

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
        """Wait until block `number` is exported. Raises `LedgerUnavailable` if blocks stop coming."""
        with self._changed:
            while self._last < number:
                if self._failure:
                    raise self._failure
                if not self._changed.wait(RETRY_SECONDS):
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
        if not block_path(self._folder, number).exists():  # Else it is from before a restart.
            write_block(self._folder, number, block, self._manifest)
        with self._changed:
            self._last = number
            self._changed.notify_all()
