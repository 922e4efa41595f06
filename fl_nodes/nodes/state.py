"""Stores the state of plug-ins round by round, so that a run can go on from any round as if it had not stopped.

A file is a pickle of {"format": 2, "parts": {name: dictionary}}, and ends in its SHA-256. Built-in plug-ins keep only
plain values, so no file names a class of ours. An index beside the folder has an empty file of the same name for each,
so that one that is lost is not taken for a round in which nothing changed. `state_migration` reads format 1.
"""

import hashlib
import os
import pickle
import pickletools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from ..events import Emit, StateNotSaved, ignore
from ..parts import Parts, put_back
from .state_migration import STAND_INS, from_format_1

FORMAT = 2

_KEPT, _LOST = ".pickle", ".lost"
_DIGEST_BYTES = 32
_ANY_ROUND = f"{'[0-9]' * 8}.*"
_PLAIN = {
    "builtins": {"bytearray", "dict", "float", "int", "list", "set"},
    "collections": {"Counter", "defaultdict", "deque"},
    "ml_dtypes": {"bfloat16"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}


class StateLost(Exception):
    """A plug-in's stored state cannot be had."""


@dataclass(frozen=True)
class StateFolder:
    """Where state is stored. Unless the run has `own_code`, which could do anything, only plain values are read."""

    folder: Path
    own_code: bool
    #: How many rounds back a run can go on from, or None for all.
    rounds_kept: int | None = None
    emit: Emit = ignore

    def read(self, owner: str, round_id: int, names: Sequence[str] = ()) -> Parts | None:
        """Return the owner's parts as they were before this round, or None if it had stored none.

        `names` are those of all its parts in order, which a file of format 1 does not give.
        """
        if not (files := _before(self.folder / owner, round_id)):
            return None
        _require_kept(files[-1])
        try:
            with files[-1].open("rb") as file:
                stored = _Unpickler(file, self.own_code).load()
            if isinstance(stored, list):
                return from_format_1(stored, names) if names else {}
            if stored["format"] != FORMAT:
                raise ValueError(f"it has format {stored['format']}, from a later release")
            return dict(stored["parts"])
        except Exception as error:
            raise StateLost(f"cannot read what a plug-in remembered, in {files[-1]}: {error}") from None


@dataclass
class StateStore:
    """Stores and restores one owner's `parts`. With no folder or no parts, it does nothing."""

    state_folder: StateFolder | None = None
    owner: str = ""
    parts: Parts = field(default_factory=dict)
    _has_recalled: bool = False
    _last: bytes = b""

    def recall(self, round_id: int) -> bool:
        """On the first call, put the parts as they were before this round. Returns whether it found them stored."""
        if self._has_recalled or not (self.state_folder and self.parts):
            return False
        self._has_recalled = True
        if (stored := self.state_folder.read(self.owner, round_id, list(self.parts))) is not None:
            put_back(self.parts, stored)
        return stored is not None

    def keep(self, round_id: int) -> None:
        """Store the parts as they are after this round, if they have changed."""
        if not ((place := self.state_folder) and self.parts):
            return
        try:
            parts = {name: part for name, part in self.parts.items() if part}
            content, suffix = cloudpickle.dumps({"format": FORMAT, "parts": parts}, protocol=5), _KEPT
        except Exception as error:  # No reason to end this run. Only going back needs it, and is refused.
            content, suffix = ascii(error).encode(), _LOST
        if self._last == (digest := hashlib.sha256(content).digest()):
            return
        (folder := place.folder / self.owner).mkdir(parents=True, exist_ok=True)
        with (draft := folder / ".part").open("wb") as file:
            file.writelines((content, digest) if suffix == _KEPT else (content,))
            file.flush()
            os.fsync(file.fileno())
        _enter_in_index(draft.replace(folder / f"{round_id:08d}{suffix}"))
        self._last = digest
        if suffix == _LOST:
            place.emit(StateNotSaved(node_id=self.owner, round_id=round_id, why=content.decode()[:200]))
        if place.rounds_kept is not None:
            for path in _before(folder, round_id - place.rounds_kept)[:-1]:
                _in_index(path).unlink(missing_ok=True)
                path.unlink(missing_ok=True)


def kept_through(folder: Path, round_id: int) -> list[Path]:
    """Return every owner's files of these rounds. Raises `StateLost` unless the last of each can be gone on from."""
    owners = sorted({owner.name for place in (folder, _index_of(folder)) for owner in place.glob("*")})
    by_owner = [files for owner in owners if (files := _before(folder / owner, round_id + 1))]
    for files in by_owner:
        _require_kept(files[-1])
    return [path for files in by_owner for path in files if path.exists()]


def index_all(folder: Path) -> None:
    """Enter the files that `StateStore` did not write here itself, such as those that a repair inherits."""
    for path in folder.glob(f"*/{_ANY_ROUND}"):
        _enter_in_index(path)


def _index_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-index")


def _in_index(path: Path) -> Path:
    return _index_of(path.parents[1]) / path.parent.name / path.name


def _enter_in_index(path: Path) -> None:
    (entry := _in_index(path)).parent.mkdir(parents=True, exist_ok=True)
    entry.touch()


def _before(folder: Path, round_id: int) -> list[Path]:
    """Return the files that one owner should have of earlier rounds."""
    names = {path.name for place in (folder, _index_of(folder.parent) / folder.name) for path in place.glob(_ANY_ROUND)}
    return [folder / name for name in sorted(names) if int(name[:8]) < round_id]


def _require_kept(path: Path) -> None:
    if not path.is_file() or (path.suffix == _KEPT and not _is_whole(path.read_bytes())):
        raise StateLost(
            f"{path}, which holds what a plug-in remembered, is {'damaged' if path.exists() else 'missing'}. "
            "Put it back from a backup, or run the scenario anew."
        )
    if path.suffix == _LOST:
        why = path.read_text("ascii", "replace")[:200]
        raise StateLost(f"what a plug-in of {path.parent.name} remembered could not be kept: {why}")


def _is_whole(content: bytes) -> bool:
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]:
        return True
    try:  # With no digest, it must be one pickle and no more. This runs none of it.
        return max(position or 0 for _, _, position in pickletools.genops(content)) == len(content) - 1
    except (ValueError, MemoryError):
        return False


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, trusts_code: bool) -> None:
        super().__init__(file)
        self._trusts_code = trusts_code

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in STAND_INS:
            return STAND_INS[module, name]
        if not (self._trusts_code or name in _PLAIN.get(module, ())):
            raise pickle.UnpicklingError(f"nothing built in keeps a {module}.{name}")
        return super().find_class(module, name)
