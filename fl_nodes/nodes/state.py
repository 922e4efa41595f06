"""What plug-ins remember, kept round by round, so that a run can go on from any round as if it had not stopped.

Each file ends in the SHA-256 of its content. An index beside the folder has an empty file of the same name for each, so
that one that is lost is not taken for a round in which nothing changed. Files of the first release have neither.
"""

import hashlib
import os
import pickle
import pickletools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from ..parts import Part, put_back
from .hooks import Report, unheard

_KEPT, _LOST = ".pickle", ".lost"
_DIGEST_BYTES = 32
_ANY_ROUND = f"{'[0-9]' * 8}.*"
_PLAIN = {
    "builtins": {"bytearray", "dict", "float", "int", "list", "set"},
    "collections": {"Counter", "defaultdict", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "fedwitness.fl_nodes.defenses.upsample": {"Ranking", "Upsample"},
    "fedwitness.attacks.traffic.nlafl": {"_Watch"},
    "fedwitness.attacks.traffic.reading": {"Listener"},
}


class StateLost(Exception):
    """What a plug-in remembered cannot be had."""


@dataclass(frozen=True)
class StateFolder:
    """Unless the run has `own_code`, which could do anything already, only plain values are read back."""

    folder: Path
    own_code: bool
    keeps_every_round: bool = True
    report: Report = unheard


@dataclass
class StateStore:
    """The `parts` in which one owner's plug-ins keep things. With none, it does nothing."""

    memory: StateFolder | None = None
    owner: str = ""
    parts: Sequence[Part] = ()
    _has_recalled: bool = False
    _last: bytes = b""

    def recall(self, round_id: int) -> None:
        """The first call puts the parts as they were before this round."""
        if self._has_recalled or not (self.memory and self.parts):
            return
        self._has_recalled = True
        if files := _before(self.memory.folder / self.owner, round_id):
            _require_kept(files[-1])
            try:
                with files[-1].open("rb") as file:
                    kept = list((pickle.Unpickler if self.memory.own_code else _PlainValues)(file).load())
            except Exception as error:
                raise StateLost(f"cannot read what a plug-in remembered, in {files[-1]}: {error}") from None
            put_back(self.parts, kept)

    def keep(self, round_id: int) -> None:
        """Stores the parts as they are after this round, if they have changed."""
        if not (self.memory and self.parts):
            return
        try:
            content, suffix = cloudpickle.dumps(list(self.parts), protocol=5), _KEPT
        except Exception as error:  # No reason to end this run. Only going back needs it, and is refused.
            content, suffix = ascii(error).encode(), _LOST
        if self._last == (digest := hashlib.sha256(content).digest()):
            return
        (folder := self.memory.folder / self.owner).mkdir(parents=True, exist_ok=True)
        with (draft := folder / ".part").open("wb") as file:
            file.write(content + digest if suffix == _KEPT else content)
            file.flush()
            os.fsync(file.fileno())
        _enter_in_index(draft.replace(folder / f"{round_id:08d}{suffix}"))
        self._last = digest
        if suffix == _LOST:
            self.memory.report("forgotten", node_id=self.owner, round_id=round_id, why=content.decode()[:200])
        if not self.memory.keeps_every_round:
            for path in _before(folder, round_id)[:-1]:
                _in_index(path).unlink(missing_ok=True)
                path.unlink(missing_ok=True)


def kept_through(folder: Path, round_id: int) -> list[Path]:
    """Every owner's files of these rounds. Raises `StateLost` unless the last of each can be gone on from."""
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
    """The files that one owner should have of earlier rounds."""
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


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, ()):
            raise pickle.UnpicklingError(f"nothing built in keeps a {module}.{name}")
        return super().find_class(module, name)
