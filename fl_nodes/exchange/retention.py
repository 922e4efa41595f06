"""Deletes the models of old rounds, where a task keeps only its last ones."""

import threading
from collections.abc import Collection, Iterable
from pathlib import Path

from fedwitness.chaincode.records import weights_file

MARKS = "used"


class Retention:
    """Deletes old files from the stores of one process: only those that it has marked. Its marks outlast a crash.

    A mark is an empty file `used/ROUND.SHA256` beside `models/`. A model may be used again, and the last use counts.
    Files with the digests `lasting` are never marked.
    """

    def __init__(self, rounds: int, model_folders: Iterable[Path], lasting: Collection[str] = ()) -> None:
        self._lasting = lasting
        self._rounds = rounds
        self._round_id = 0
        self._lock = threading.Lock()
        self._marks: dict[int, set[Path]] = {}
        self._last_use: dict[Path, int] = {}
        for folder in model_folders:
            for mark in sorted(folder.with_name(MARKS).glob(f"{'[0-9]' * 8}.*")):
                self._note(mark)

    def mark(self, folder: Path, sha256: str) -> None:
        if sha256 in self._lasting:
            return
        with self._lock:
            folder.with_name(MARKS).mkdir(parents=True, exist_ok=True)
            (mark := folder.with_name(MARKS) / f"{self._round_id:08d}.{sha256}").touch()
            self._note(mark)

    def open(self, round_id: int) -> None:
        """Delete what is now too old. What is stored from now on belongs to this round."""
        with self._lock:
            self._round_id = round_id
            for old in sorted(number for number in self._marks if number < round_id - self._rounds):
                for mark in self._marks.pop(old):
                    if self._last_use[model := _model_of(mark)] == old:
                        del self._last_use[model]
                        model.unlink(missing_ok=True)
                    mark.unlink()

    def _note(self, mark: Path) -> None:
        round_id, model = int(mark.name[:8]), _model_of(mark)
        self._marks.setdefault(round_id, set()).add(mark)
        self._last_use[model] = max(round_id, self._last_use.get(model, 0))


def _model_of(mark: Path) -> Path:
    return mark.parent.with_name("models") / weights_file(mark.name[9:])
