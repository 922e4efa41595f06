"""The model store of a simulated server, which shares disk space with its clients' stores."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from io import FileIO
from pathlib import Path

from fedwitness.chaincode.records import FileRef, weights_file
from fedwitness.fl_nodes.exchange.receiving import verified
from fedwitness.fl_nodes.exchange.retention import Retention
from fedwitness.fl_nodes.exchange.store import ModelStore, models_folder
from fedwitness.fl_nodes.weights import blocks

_PIECE_BYTES = 2**18


class SharedStore(ModelStore):
    def __init__(self, nodes: Path, node_id: str, retention: Retention | None) -> None:
        super().__init__(nodes, node_id, retention)
        self._folder_of = cache(partial(models_folder, nodes))

    def receive(self, file: FileRef, holder: str, pieces: Iterator[bytes]) -> None:
        """Link to the holder's own file, if that has the same bytes as those that come over the network."""
        path = os.path.join(self._folder_of(holder), weights_file(file.sha256))
        try:
            original = FileIO(path)
        except OSError:
            return super().receive(file, holder, pieces)
        with original:
            pieces, alike, unlike = iter(pieces), 0, b""
            for piece in verified(pieces, file.sha256):
                if original.read(len(piece)) != piece:
                    unlike = piece
                    break
                alike += len(piece)
            else:
                if not original.read(1) and self._link(path, file.sha256):
                    return None
            first = (os.pread(original.fileno(), b.stop - b.start, b.start) for b in blocks(alike, _PIECE_BYTES))
            return super().receive(file, holder, itertools.chain(first, [unlike], pieces))

    def _link(self, original: str, sha256: str) -> bool:
        """Returns whether the file is in this store now."""
        with suppress(OSError):
            if not self._is_held(sha256):
                os.link(original, self.path(sha256))
            return True
        return False
