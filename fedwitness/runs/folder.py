"""Names the files of a run folder, and writes files atomically."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class RunFolder:
    """The paths inside a run's folder, an evidence folder or a deployed role's folder."""

    path: Path

    @classmethod
    def existing(cls, path: PathLike) -> "RunFolder":
        """Return the folder at `path`. Raises `InputError` unless it holds a ledger."""
        folder = cls(Path(path).expanduser())
        if not folder.ledger.is_dir():
            problem = "holds no ledger/" if folder.path.is_dir() else "is not a folder"
            raise InputError(f"{folder.path} {problem}. Name the folder that a run wrote.")
        return folder

    @property
    def scenario(self) -> Path:
        return self.path / "scenario.yaml"

    @property
    def repair(self) -> Path:
        return self.path / "repair.json"

    @property
    def evidence_manifest(self) -> Path:
        return self.path / "evidence.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def tracking_state(self) -> Path:
        return self.private / "tracking"

    @property
    def truth(self) -> Path:
        return self.path / "truth.json"

    @property
    def stop_request(self) -> Path:
        return self.private / "stop"

    @property
    def error(self) -> Path:
        return self.path / "error.txt"

    @property
    def journal(self) -> Path:
        return self.private / "journal.jsonl"

    @property
    def deployed_task(self) -> Path:
        """The task, as a deployed server stores it before sending it."""
        return self.private / "task.json"

    @property
    def start(self) -> Path:
        return self.private / "start.json"

    @property
    def addresses(self) -> Path:
        return self.private / "addresses.sqlite"

    @property
    def own_fabric(self) -> Path:
        return self.private / "fabric"

    @property
    def memory(self) -> Path:
        return self.private / "memory"

    @property
    def openings(self) -> Path:
        """The folder of the files that open the clients' commitments."""
        return self.private / "commitments"

    @property
    def ledger(self) -> Path:
        return self.path / "ledger"

    @property
    def nodes(self) -> Path:
        return self.path / "nodes"

    @property
    def private(self) -> Path:
        return self.path / "private"

    @property
    def keys(self) -> Path:
        return self.private / "keys"

    @property
    def secret(self) -> Path:
        return self.private / "noise.secret"

    def new_pcap(self) -> Path:
        """Return an unused name for a packet capture, since a resumed run keeps its earlier ones."""
        paths = (self.path / f"traffic{f'-{n}' if n > 1 else ''}.pcap" for n in itertools.count(1))
        return next(path for path in paths if not path.exists())

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.json"


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a path to write, which then replaces `path` atomically. If `durable`, a power cut leaves no half file."""
    draft = path.with_name(f"{path.name}.part")
    yield draft
    if durable:
        with draft.open("rb") as file:
            os.fsync(file.fileno())
    draft.replace(path)


def write_json(path: Path, value: Any, *, durable: bool = False) -> None:
    """Write a JSON file atomically."""
    with replacing(path, durable=durable) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")
