"""Finds the files in nodes/ that records name, and hashes each once."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from fedwitness.chaincode.records import weights_file
from fedwitness.fl_nodes.exchange.store import file_digest, models_folder
from fedwitness.ledger_gateway.world_state import KeyValues

from ..runs.folder import RunFolder
from .findings import AuditReport, Finding, Location

_MODEL_FILE = re.compile(r"[0-9a-f]{64}\.safetensors")


@dataclass(frozen=True)
class Copy:
    """A file in a node's folder, with the digest that it really has, or else the reason why it cannot be read."""

    path: Path
    digest: str | None
    #: Whether that is the digest in its name.
    is_intact: bool = False
    #: Identifies the file on disk, so it is the same for all hard links to the file.
    identity: str = ""
    error: str | None = None


class ModelFiles:
    """Finds and hashes the model files of one folder, for all its tasks, and reports those that are damaged."""

    codes = ("model-damaged", "model-unreadable")

    def __init__(self, folder: RunFolder, report: AuditReport) -> None:
        self._folder = folder
        self._report = report
        self._digests = KeyValues()
        self._reported: set[str] = set()
        self._models_of = lru_cache(1024)(partial(models_folder, folder.nodes))

    def copies(self, sha256: str, holders: list[str]) -> list[Copy]:
        """Return the files under this digest's name that these nodes hold."""
        paths = [self._models_of(holder) / weights_file(sha256) for holder in dict.fromkeys(holders)]
        return [self._hashed(path) for path in paths if path.is_file()]

    def damage(self, copy: Copy, at: Location) -> Iterator[Finding]:
        """Yield what is wrong with a copy. A damaged file is reported once, however many links it has."""
        if copy.is_intact or copy.identity in self._reported:
            return
        name = copy.path.relative_to(self._folder.path)
        if copy.digest is None:
            yield at.unchecked("model-unreadable", None, f"Cannot read {name}: {copy.error}.")
        else:
            self._reported.add(copy.identity)
            yield at.proof(
                "model-damaged", None, f"{name} was changed after it was stored: it hashes to {copy.digest}."
            )

    def check_the_rest(self) -> None:
        """Report damage to files that no record names, such as one stored just before a crash."""
        for folder in sorted(path for path in self._folder.nodes.glob("*/models") if path.is_dir()):
            with suppress(PermissionError), os.scandir(folder) as entries:
                for entry in entries:
                    if _MODEL_FILE.fullmatch(entry.name) and entry.is_file():
                        self._report.add(*self.damage(self._hashed(folder / entry.name), Location()))

    def close(self) -> None:
        self._digests.close()

    def _hashed(self, path: Path) -> Copy:
        try:
            status = path.stat()
            identity = f"{status.st_dev}/{status.st_ino}/{path.name}"  # With the name, since inodes are reused.
            if (digest := self._digests.get(identity)) is None:
                self._digests.update({identity: (digest := bytes.fromhex(file_digest(path)))})
                self._report.checked["model files"] += 1
        except OSError as error:
            return Copy(path, None, error=error.strerror)
        return Copy(path, digest.hex(), weights_file(digest.hex()) == path.name, identity)
