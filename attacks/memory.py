"""What attacks remember, kept round by round, so that a run can go on from any round as if it had not stopped.

The server's rules need none of this: what they remember follows from the ledger.
"""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .campaign import AttackFailed

Part = dict[Any, Any]

_KEPT, _LOST = ".pickle", ".lost"
_PLAIN = {
    "builtins": {"bytearray", "dict", "float", "int", "list", "set"},
    "collections": {"Counter", "defaultdict", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "fedwitness.fl_nodes.defenses.upsample": {"Ranking"},
    "fedwitness.attacks.traffic.nlafl": {"_Watch"},
    "fedwitness.attacks.traffic.reading": {"Listener"},
}


@dataclass(frozen=True)
class Memory:
    """Unless the run has `own_code`, which could do anything already, only plain values are read back."""

    folder: Path
    own_code: bool

    def tie(self, owner: str, parts: Sequence[Part]) -> Callable[[int], None]:
        """Fills `parts` with what `owner` last kept. Gives the function that keeps them as they are after a round."""
        folder, last = self.folder / owner, b""
        if parts and (files := sorted(folder.glob(f"*{_KEPT}"))):
            for part, kept in zip(parts, self._read(files[-1]), strict=True):
                part.clear()
                part.update(kept)

        def keep(round_id: int) -> None:
            nonlocal last
            if not parts:
                return
            try:
                content, suffix = pickle.dumps(list(parts), protocol=5), _KEPT
            except Exception as error:  # No reason to end this run. Only a restart needs it, and is refused.
                content, suffix = ascii(error).encode(), _LOST
            if last != (last := hashlib.sha256(content).digest()):
                folder.mkdir(exist_ok=True)
                (draft := folder / ".part").write_bytes(content)
                draft.replace(folder / f"{round_id:08d}{suffix}")

        return keep

    def _read(self, path: Path) -> list[Part]:
        try:
            with path.open("rb") as file:
                return list((pickle.Unpickler if self.own_code else _PlainValues)(file).load())
        except Exception as error:
            raise AttackFailed(f"cannot read what an attack remembered, in {path}: {error}") from None


def kept_through(folder: Path, round_id: int) -> list[Path]:
    """The files of these rounds. Raises `ValueError` if one says that something could not be kept."""
    files = sorted(path for path in folder.glob(f"*/{'[0-9]' * 8}.*") if int(path.name[:8]) <= round_id)
    for newest in {path.parent: path for path in files}.values():
        if newest.suffix == _LOST:
            why = newest.read_text("ascii", "replace")[:200]
            raise ValueError(f"what a plug-in of {newest.parent.name} remembered could not be kept: {why}")
    return files


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, ()):
            raise pickle.UnpicklingError(f"no built-in attack keeps a {module}.{name}")
        return super().find_class(module, name)
