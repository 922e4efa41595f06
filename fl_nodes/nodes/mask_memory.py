"""Stores a client's secrets and progress in a secure round, so that a restart can neither lose nor repeat a step.

A round's file starts with the mask secret, which the client keeps so that it can be replayed. A line of JSON follows
for each change, and the last counts. Those lines are erased when the round closes, and the next round moves the file
to `kept/`.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import ValidationError

from fedwitness.chaincode.records import Digest, FileRef, Provenance, Strict

from ..algorithms.secure.client import Memory
from ..algorithms.secure.encoding import Layout
from ..algorithms.secure.primitives import Words
from ..exchange.store import ModelStore
from ..weights import Weights

_ANY_ROUND = "[0-9]" * 8
_KEPT = "kept"


class RoundIsOver(Exception):
    """The client has left this round behind, or took part in another version of it."""


class _FirstLine(Strict):
    format: Literal[1] = 1
    mask_secret: Digest
    commitment_sha256: Digest | None


def masking_folder(private: Path, task_tx_id: str, node_id: str) -> Path:
    """Return a client's own folder for one task."""
    return private / "masking" / task_tx_id / node_id


class MaskMemory:
    """One client's `Storage` in one round. `folder` is its `masking_folder`."""

    def __init__(self, folder: Path, round_id: int, store: ModelStore, layout: Layout) -> None:
        self._file = folder / f"{round_id:08d}"
        self._store = store
        self._layout = layout

    def recall(self, global_tx_id: str, provenance: Provenance | None = None) -> Memory:
        """Return what the client has done in the round. The first call draws the secrets."""
        (folder := self._file.parent).mkdir(mode=0o700, parents=True, exist_ok=True)
        files = list(folder.glob(_ANY_ROUND))
        if any(file > self._file for file in files):
            raise RoundIsOver("it has taken part in a later round")
        if self._file not in files:
            # Named only once it has both lines, since a file with fewer stands for a closed round.
            (draft := self._file.with_suffix(".part")).unlink(missing_ok=True)
            erased, kept = secrets.token_hex(32), secrets.token_hex(32)
            commitment, repeats = (provenance.commitment_sha256, provenance.repeats) if provenance else (None, None)
            first = Memory(secret=erased, mask_secret=kept, global_tx_id=global_tx_id, repeats=repeats)
            _append(draft, _FirstLine(mask_secret=kept, commitment_sha256=commitment), first)
            draft.replace(self._file)
        for file in set(files) - {self._file}:
            _put_away(file)
        return self._read(global_tx_id)

    def repeats(self, global_tx_id: str) -> int | None:
        """Return the `repeats` of the training that the client offered in this round before a restart, if any."""
        try:
            return self._read(global_tx_id).repeats
        except (FileNotFoundError, RoundIsOver):
            return None

    def _read(self, global_tx_id: str) -> Memory:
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
        """Erase all but the mask secret."""
        _forget(self._file)

    def save_vector(self, words: Words) -> FileRef:
        return self._store.save(vector_file(words)).ref

    def load_vector(self, file: FileRef) -> Words:
        return load_vector(self._store, file.sha256, self._layout)


def forget_before(folder: Path, round_id: int) -> None:
    """Erase all but a client's mask secrets of the rounds before this one."""
    for file in folder.glob(_ANY_ROUND):
        if int(file.name) < round_id:
            _forget(file)


def kept_secrets(folder: Path, commitment: str | None) -> dict[int, str]:
    """Return a client's mask secret of each round under this commitment, without those that are lost or damaged."""
    found: dict[int, str] = {}
    # In this order, since a running client may move a file from the first place to the second.
    for place in folder, folder / _KEPT:
        for file in place.glob(_ANY_ROUND):
            with suppress(FileNotFoundError):
                if (line := _parsed(_first_line(file))) and line.commitment_sha256 == commitment:
                    found.setdefault(int(file.name), line.mask_secret)
    return dict(sorted(found.items()))


def mask_secret(folder: Path, round_id: int) -> str | None:
    """Return a client's mask secret of its latest round, unless that is another, or the secret is lost."""
    try:
        line = _parsed(_first_line(folder / f"{round_id:08d}"))
    except FileNotFoundError:
        return None
    return line.mask_secret if line else None


def _append(path: Path, *lines: Strict) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(line.model_dump_json().encode() + b"\n" for line in lines)


def _forget(path: Path) -> None:
    with suppress(FileNotFoundError):
        line = _first_line(path)
        os.truncate(path, len(line) if _parsed(line) else 0)


def _put_away(path: Path) -> None:
    """Move a closed round's file, so that starting a round does not take longer with each one."""
    _forget(path)
    (kept := path.with_name(_KEPT)).mkdir(mode=0o700, exist_ok=True)
    with suppress(FileNotFoundError):
        path.replace(kept / path.name)


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline()


def _parsed(line: bytes) -> _FirstLine | None:
    try:
        return _FirstLine.model_validate_json(line)
    except ValidationError:  # An earlier release wrote no such line.
        return None


def vector_file(words: Words) -> Weights:
    """Return the content of a masked vector's file."""
    return {"masked": words.view("<i4")}


def load_vector(store: ModelStore, sha256: str, layout: Layout) -> Words:
    """Read a masked vector, or raise `UnusableModel`."""
    return store.load(sha256, "", layout.masked_tensors)["masked"].view(np.uint32)
