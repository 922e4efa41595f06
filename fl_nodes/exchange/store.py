"""A node's model files, each named by its SHA-256."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from fedwitness.chaincode.records import FileRef, Task, Tensor, weights_file

from ..weights import UnusableModel, Weights, load_weights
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
        self.retention = retention
        self.folder = models_folder(nodes, node_id)

    def path(self, sha256: str) -> Path:
        return self.folder / weights_file(sha256)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f".{secrets.token_hex(8)}.part"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def save(self, weights: Weights) -> StoredModel:
        with self.scratch() as path:
            # safetensors writes an array's memory as it lies, whatever its strides.
            save_file({name: np.asarray(values, order="C") for name, values in weights.items()}, path)
            path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors makes it owner-only.
            stored = StoredModel(file_digest(path), path.stat().st_size)
            if not self._is_held(stored.sha256):
                self._commit(path, stored.sha256)
        return stored

    def receive(self, file: FileRef, holder: str, pieces: Iterator[bytes]) -> None:
        """Keep a file that arrives from `holder`. Raises `UnusableModel` if it has another digest."""
        with self.scratch() as path:
            with path.open("wb") as scratch:
                # The pieces come from a generator, so a full disk here is never taken for a failed transfer.
                scratch.writelines(verified(pieces, file.sha256))
            self.keep_fetched(path, file.sha256, holder)

    def keep_fetched(self, fetched: Path, sha256: str, holder: str) -> None:
        """Keep a scratch file that came from `holder`, and whose digest has been checked."""
        if not self._is_held(sha256):
            self._commit(fetched, sha256)

    def load(self, sha256: str, maker: str, tensors: Sequence[Tensor] | None) -> Weights:
        """Read a file of this store, whoever made it."""
        return read_file(self.path(sha256), tensors)

    def _is_held(self, sha256: str) -> bool:
        """Whether the file is here. Either way, it now counts as used in this round."""
        if self.retention:
            self.retention.mark(self.folder, sha256)
        return self.path(sha256).exists()

    def _commit(self, scratch: Path, sha256: str) -> None:
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(self.path(sha256))
