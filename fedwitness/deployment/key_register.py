"""Keeps the owner's list of the keys that it has revoked or replaced, with one file for each change."""

import threading
from functools import cached_property
from pathlib import Path
from typing import Literal

from fedwitness.chaincode.envelope import Identity, from_base64, read_identity
from fedwitness.chaincode.records import Consent, Name, PublicKey, Strict

from ..runs.folder import write_json
from .private_files import reading


class Change(Strict):
    """One retired key. `certificate` is that of the key which took its place, as DER, if one did."""

    format: Literal[1] = 1
    time: str
    name: Name
    role: Literal["client", "gateway"]
    old_key: PublicKey
    certificate: str | None = None
    consent: Consent | None = None

    @cached_property
    def identity(self) -> Identity | None:
        return read_identity(from_base64(self.certificate)) if self.certificate else None

    @property
    def new_key(self) -> str | None:
        return self.identity.public_key if self.identity else None


class KeyRegister:
    """The changes in the owner's folder. Commands add to them while the server runs, so each call looks for more."""

    def __init__(self, owner_folder: Path) -> None:
        self._folder = owner_folder / "key-changes"
        self._changes: list[Change] = []
        self._retired: set[str] = set()
        self._latest: dict[str, Change] = {}
        self._lock = threading.Lock()

    def changes(self) -> list[Change]:
        """Return all changes, oldest first."""
        with self._lock:
            self._read_on()
            return list(self._changes)

    def is_retired(self, public_key: str) -> bool:
        with self._lock:
            self._read_on()
            return public_key in self._retired

    def latest(self, name: str) -> Change | None:
        """Return the last change of that silo's key, if it has had one."""
        with self._lock:
            self._read_on()
            return self._latest.get(name)

    def add(self, change: Change) -> None:
        """Store a change. The caller holds the lock on the owner's folder."""
        self._folder.mkdir(exist_ok=True)
        write_json(self._file(len(self.changes()) + 1), change.model_dump(), durable=True)

    def _read_on(self) -> None:
        while (file := self._file(len(self._changes) + 1)).exists():
            with reading(file):
                change = Change.model_validate_json(file.read_bytes())
                _ = change.identity  # So that a damaged certificate names its file.
            self._changes.append(change)
            self._retired.add(change.old_key)
            self._latest[change.name] = change

    def _file(self, number: int) -> Path:
        return self._folder / f"{number:06d}.json"
