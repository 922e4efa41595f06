"""Stores a client's secret and progress in a secure round, so that a restart can neither lose nor repeat a step.

A round's file has a line of JSON for each change, and the last counts. It is emptied when the round closes.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from fedwitness.chaincode.records import FileRef

from ..algorithms.secure.client import Memory
from ..algorithms.secure.encoding import Layout
from ..algorithms.secure.primitives import Words
from ..exchange.store import ModelStore

_ANY_ROUND = "[0-9]" * 8


class RoundIsOver(Exception):
    """The client has left this round behind, or took part in another version of it."""


class MaskMemory:
    """One client's `Storage` in one round. `folder` is its own, for one task."""

    def __init__(self, folder: Path, round_id: int, store: ModelStore, layout: Layout) -> None:
        self._file = folder / f"{round_id:08d}"
        self._store = store
        self._layout = layout

    def recall(self, global_tx_id: str) -> Memory:
        """Return what the client has done in the round. The first call draws the secret."""
        (folder := self._file.parent).mkdir(mode=0o700, parents=True, exist_ok=True)
        files = list(folder.glob(_ANY_ROUND))
        if any(file > self._file for file in files):
            raise RoundIsOver("it has taken part in a later round")
        if self._file not in files:
            # Named only once it has its line, since an empty file stands for a closed round.
            (draft := self._file.with_suffix(".part")).unlink(missing_ok=True)
            _append(draft, Memory(secret=secrets.token_hex(32), global_tx_id=global_tx_id))
            draft.replace(self._file)
        for file in set(files) - {self._file}:
            file.unlink(missing_ok=True)
        try:
            memory = Memory.model_validate_json(self._file.read_bytes().rstrip().rpartition(b"\n")[2])
        except ValidationError:  # An earlier line might lack the step that must not be repeated.
            raise RoundIsOver(f"the round has closed, or {self._file} is damaged") from None
        if memory.global_tx_id != global_tx_id:
            raise RoundIsOver("it was shown another global record for this round before")
        return memory

    def remember(self, memory: Memory) -> None:
        _append(self._file, memory)

    def sync(self) -> None:
        """Wait until all that was remembered is on the disk. No reply may be sent before that."""
        with self._file.open("rb") as file:
            os.fsync(file.fileno())

    def forget(self) -> None:
        """Erase the secret. With it, whoever kept the masked vector could read the update."""
        with suppress(FileNotFoundError):
            os.truncate(self._file, 0)

    def save_vector(self, words: Words) -> FileRef:
        return self._store.save({"masked": words.view("<i4")}).ref

    def load_vector(self, file: FileRef) -> Words:
        return load_vector(self._store, file.sha256, self._layout)


def _append(path: Path, memory: Memory) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(memory.model_dump_json().encode() + b"\n")


def forget_before(folder: Path, round_id: int) -> None:
    """Erase a client's secrets of the rounds before this one."""
    for file in folder.glob(_ANY_ROUND):
        if int(file.name) < round_id:
            with suppress(FileNotFoundError):
                os.truncate(file, 0)


def load_vector(store: ModelStore, sha256: str, layout: Layout) -> Words:
    """Read a masked vector, or raise `UnusableModel`."""
    return store.load(sha256, "", layout.masked_tensors)["masked"].view(np.uint32)
