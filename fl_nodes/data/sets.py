"""The built-in data sets."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .download import Progress, cache_folder, download_once
from .idx import find_idx, read_idx
from .samples import DataError, DataSet, Samples

FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_CLASSES = 10


@dataclass(frozen=True)
class IdxSet:
    """Four IDX files. `mean` and `std` are those of the original training pixels, from 0 to 255."""

    name: str
    about: str
    mean: float
    std: float
    labels_sha256: str
    url: str = ""
    md5s: tuple[str, ...] = ()

    def load(self, folder: Path | None, progress: Progress) -> DataSet:
        folder = folder or self._own_folder(progress)
        paths = [find_idx(folder, name) for name in FILES]
        train, test = _read_samples(*paths[:2]), _read_samples(*paths[2:])
        # The sets' files have the same names, so a wrong folder would give wrong numbers in silence.
        labels = hashlib.sha256(train.y.astype(np.uint8).tobytes()).hexdigest()
        for other in DATA_SETS.values():
            if labels == other.labels_sha256 != self.labels_sha256:
                raise DataError("data.name", f"{folder} holds {other.name}, not {self.name}")
        return DataSet(train, test, _CLASSES, self.mean, self.std)

    def _own_folder(self, progress: Progress) -> Path:
        if not self.url:
            return Path(__file__).with_name("mnist_sample")
        folder = cache_folder() / self.name
        for name, md5 in zip(FILES, self.md5s, strict=True):
            download_once(self.url + name, md5, folder / name, progress)
        return folder


def _read_samples(images_path: Path, labels_path: Path) -> Samples:
    images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
    if images.shape != (len(labels), 28, 28):
        raise DataError("data.path", f"{images_path} has shape {images.shape}, not ({len(labels)}, 28, 28)")
    if labels.max() >= _CLASSES:
        raise DataError("data.path", f"{labels_path} holds the label {labels.max()}; 0 to 9 are allowed")
    return Samples(images[:, np.newaxis], labels.astype(np.int64))


DATA_SETS = {
    data_set.name: data_set
    for data_set in (
        IdxSet(
            "mnist-sample",
            "8,000 training and 2,000 test images of MNIST. Ships in the package.",
            mean=33.32,
            std=78.57,
            labels_sha256="b88a12d009d17b4d07365a301a7eb6df858286c159dd6f425034b813c819ac02",
        ),
        IdxSet(
            "mnist",
            "Handwritten digits, 60,000 + 10,000 (LeCun, Cortes and Burges).",
            mean=33.32,
            std=78.57,
            labels_sha256="1feba77c54802fa5339a11837ea4b2866434b83314ec45192930f1df69120c13",
            url="https://ossci-datasets.s3.amazonaws.com/mnist/",
            md5s=(
                "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                "d53e105ee54ea40749a09fcbcd1e9432",
                "9fb629c4189551a2d022fa330f9573f3",
                "ec29112dd5afa0611ce80d1b7f02629c",
            ),
        ),
        IdxSet(
            "fashion-mnist",
            "Clothes, 60,000 + 10,000 (Xiao, Rasul and Vollgraf, Zalando Research).",
            mean=72.94,
            std=90.02,
            labels_sha256="657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7",
            url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            md5s=(
                "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
                "25c81989df183df01b3e8a0aad5dffbe",
                "bef4ecab320f06d8554ea6380940ec79",
                "bb300cfdad3c16e7a12a480ee83cd310",
            ),
        ),
    )
}
