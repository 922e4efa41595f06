"""The model store of a simulated server, which shares disk space with its clients' stores."""

import os
from contextlib import suppress
from pathlib import Path

from fedwitness.fl_nodes.exchange.retention import Retention
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest


class SharedStore(ModelStore):
    def __init__(self, nodes: Path, node_id: str, retention: Retention | None) -> None:
        super().__init__(nodes, node_id, retention)
        self._nodes = nodes

    def keep_fetched(self, fetched: Path, sha256: str, holder: str) -> None:
        """Link to the holder's own file, if that has the same bytes as the one that came over the network."""
        if self._is_held(sha256):
            return
        original = ModelStore(self._nodes, holder).path(sha256)
        with suppress(OSError):
            if file_digest(original) == sha256:
                os.link(original, self.path(sha256))
                return
        super().keep_fetched(fetched, sha256, holder)
