"""A node's model files, each named by its SHA-256."""

import hashlib
import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedWriter, FileIO
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedwitness.chaincode.records import FileRef, Task, Tensor, weights_file

from ..file_format import file_pieces
from ..model_file import ModelFile, load_weights
from ..weights import UnusableModel, Weights, digest_of_pieces
from .receiving import verified
from .retention import Retention


@dataclass(frozen=True)
class StoredModel:
    """A file in a store."""

    sha256: str
    size: int

    @property
    def ref(self) -> FileRef:
        return FileRef(sha256=self.sha256, size=self.size)

    @property
    def fields(self) -> dict[str, str | int]:
        return {"weights_file": weights_file(self.sha256), "sha256": self.sha256, "size": self.size}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_file(path: Path, tensors: Sequence[Tensor] | None) -> Weights:
    """Read a file that must hold these tensors or, with None, any arrays. Raises `UnusableModel`."""
    try:
        return load_file(path) if tensors is None else load_weights(path, tensors)
    except (SafetensorError, TypeError):
        raise UnusableModel("unreadable", "the file is not in the safetensors format") from None


def models_folder(nodes: Path, node_id: str) -> Path:
    return nodes / node_id / "models"


def retention_of(task: Task, nodes: Path, node_ids: Iterable[str]) -> Retention | None:
    folders = (models_folder(nodes, node_id) for node_id in node_ids)
    # An earlier task keeps the parent as its own, and silos that join late check a fresh start.
    lasting = [start.sha256] if (start := task.follows and (task.parent or task.follows.fresh)) else []
    if task.follows and task.start_from:  # An earlier task may have begun from the same file.
        lasting.append(task.start_from.first_model_sha256)
    return None if task.keep_models == "all" else Retention(task.keep_models, folders, lasting)


def remove_scratch_files(nodes: Path, node_id: str = "*") -> None:
    """Clear away what a killed node was writing."""
    for path in nodes.glob(f"{node_id}/models/.*"):
        path.unlink()


class ModelStore:
    """Stores a node's files. One gets its name only once it is whole and on the disk."""

    def __init__(self, nodes: Path, node_id: str, retention: Retention | None = None) -> None:
        self._retention = retention
        self.folder = models_folder(nodes, node_id)
        self._opened: dict[str, ModelFile] = {}
        self._staged: list[tuple[str, str]] = []
        self._syncing = threading.Lock()

    def path(self, sha256: str) -> Path:
        return self.folder / weights_file(sha256)

    def open_round(self, round_id: int) -> None:
        """Count what is stored from now on as this round's, and delete what the task no longer keeps."""
        self._opened.clear()
        if self._retention:
            self._retention.open(round_id)

    def save(self, weights: Weights) -> StoredModel:
        stored = self.stage(weights)
        self.sync()
        return stored

    def stage(self, weights: Weights) -> StoredModel:
        """Write a file without waiting for the disk. It is in the store only after `sync`."""
        pieces = list(file_pieces(weights))
        stored = StoredModel(digest_of_pieces(pieces), sum(map(len, pieces)))
        if not self._is_held(stored.sha256):
            self._staged.append((self._write(pieces), stored.sha256))
        return stored

    def sync(self) -> None:
        """Wait until all that was staged is on the disk, under its name."""
        with self._syncing:
            while self._staged:
                self._commit(*self._staged.pop(0))

    def receive(self, file: FileRef, holder: str, pieces: Iterator[bytes]) -> None:
        """Keep a file that arrives from `holder`. Raises `UnusableModel` if it has another digest."""
        scratch = self._write(verified(pieces, file.sha256))
        if self._is_held(file.sha256):
            os.unlink(scratch)
        else:
            self._commit(scratch, file.sha256)

    def load(self, sha256: str, maker: str, tensors: Sequence[Tensor] | None) -> Weights:
        """Read a file of this store, whoever made it."""
        return read_file(self.path(sha256), tensors)

    def open(self, sha256: str, maker: str, tensors: Sequence[Tensor]) -> ModelFile:
        """Return a file of this store to read parts of. It is checked when the round first asks for it."""
        if (file := self._opened.get(sha256)) is None or file.tensors != tensors:
            file = self._opened[sha256] = ModelFile(self.path(sha256), tensors).checked()
        return file

    def _is_held(self, sha256: str) -> bool:
        """Whether the file is here. Either way, it now counts as used in this round."""
        if self._retention:
            self._retention.mark(self.folder, sha256)
        return os.path.exists(self.path(sha256))

    def _write(self, pieces: Iterable[bytes | memoryview]) -> str:
        """Return the scratch file that now holds these pieces."""
        scratch = f"{self.folder}/.{secrets.token_hex(8)}.part"
        if not os.path.isdir(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with _removed_on_failure(scratch), BufferedWriter(FileIO(scratch, "x")) as file:
            # A download is a generator, so a full disk here is never taken for a failed transfer.
            file.writelines(pieces)
        return scratch

    def _commit(self, scratch: str, sha256: str) -> None:
        with _removed_on_failure(scratch), FileIO(scratch) as file:
            os.fsync(file.fileno())
            os.replace(scratch, self.path(sha256))


@contextmanager
def _removed_on_failure(path: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        Path(path).unlink(missing_ok=True)
        raise
