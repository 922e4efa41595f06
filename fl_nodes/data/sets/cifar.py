"""Reads CIFAR-10's original pickles, with an unpickler that builds only arrays."""

import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..download import Progress, cache_folder, download_once
from ..samples import DataSet, Samples, image_set
from ..source import DataSource
from .archive import read_files
from .arrays import Npz

_FOLDER = "cifar-10-batches-py"
_BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


class Cifar10(DataSource):
    """Small colour photographs of ten kinds of thing, 50,000 + 10,000.

    Source: Krizhevsky, "Learning Multiple Layers of Features from Tiny Images", 2009.
    """

    default_model = "cnn"

    def fetch(self, progress: Progress) -> Path:
        archive, md5 = (
            cache_folder() / "cifar10" / "cifar-10-python.tar.gz",
            "c58f30108f718f92721af3b95e74349a",
        )
        download_once(f"https://www.cs.toronto.edu/~kriz/{archive.name}", md5, archive, progress)
        return archive

    def shape(self, path: Path) -> DataSet:
        """Read the archive, its unpacked folder, or an .npz of it."""
        if path.is_dir() and len(inside := [*path.glob(_FOLDER)] or [*path.glob("*.tar.gz"), *path.glob("*.npz")]) == 1:
            path = inside[0]
        if path.suffix == ".npz":
            return Npz(renumber=False).shape(path)
        batches = read_files(path, _FOLDER, _BATCHES, lambda file, _: _read_batch(file))
        train = Samples(np.concatenate([b.x for b in batches[:-1]]), np.concatenate([b.y for b in batches[:-1]]))
        return image_set(train, batches[-1], 10)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return np.empty(0).__reduce__()[0] if name == "_reconstruct" else getattr(np, name)
        raise ValueError(f"a batch asks for {module}.{name}, and may hold only arrays")


def _read_batch(file: IO[bytes]) -> Samples:
    batch = _ArraysOnly(file, encoding="latin1").load()
    return Samples(batch["data"].reshape(-1, 3, 32, 32), np.asarray(batch["labels"], np.int64))
