"""A node's model files, each named by its SHA-256."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedWriter, FileIO
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedwitness.chaincode.records import FileRef, Task, Tensor, weights_file

from ..file_format import file_pieces
from ..weights import ModelFile, UnusableModel, Weights, digest_of, load_weights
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
    return None if task.keep_models == "all" else Retention(task.keep_models, folders)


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

    def path(self, sha256: str) -> Path:
        return self.folder / weights_file(sha256)

    def open_round(self, round_id: int) -> None:
        """Count what is stored from now on as this round's, and delete what the task no longer keeps."""
        self._opened.clear()
        if self._retention:
            self._retention.open(round_id)

    def save(self, weights: Weights) -> StoredModel:
        pieces = list(file_pieces(weights))
        stored = StoredModel(digest_of(pieces), sum(map(len, pieces)))
        if not self._is_held(stored.sha256):
            self._write(stored.sha256, pieces)
        return stored

    def receive(self, file: FileRef, holder: str, pieces: Iterator[bytes]) -> None:
        """Keep a file that arrives from `holder`. Raises `UnusableModel` if it has another digest."""
        self._write(file.sha256, verified(pieces, file.sha256))

    def load(self, sha256: str, maker: str, tensors: Sequence[Tensor] | None) -> Weights:
        """Read a file of this store, whoever made it."""
        return read_file(self.path(sha256), tensors)

    def open(self, sha256: str, maker: str, tensors: Sequence[Tensor]) -> ModelFile:
        """Return a file of this store to read parts of. It is checked when the round first asks for it."""
        if (file := self._opened.get(sha256)) is None or file.tensors is not tensors:
            file = self._opened[sha256] = ModelFile(self.path(sha256), tensors).checked()
        return file

    def _is_held(self, sha256: str) -> bool:
        """Whether the file is here. Either way, it now counts as used in this round."""
        if self._retention:
            self._retention.mark(self.folder, sha256)
        return os.path.exists(self.path(sha256))

    def _write(self, sha256: str, pieces: Iterable[bytes | memoryview]) -> None:
        scratch = f"{self.folder}/.{secrets.token_hex(8)}.part"
        try:
            with self._create(scratch) as file:
                # A download is a generator, so a full disk here is never taken for a failed transfer.
                file.writelines(pieces)
                if self._is_held(sha256):
                    return
                file.flush()
                os.fsync(file.fileno())
            self._commit(scratch, sha256)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(scratch)

    def _commit(self, scratch: str, sha256: str) -> None:
        os.replace(scratch, self.path(sha256))

    def _create(self, path: str) -> BufferedWriter:
        try:
            return BufferedWriter(FileIO(path, "x"))
        except FileNotFoundError:
            self.folder.mkdir(parents=True, exist_ok=True)
            return BufferedWriter(FileIO(path, "x"))
