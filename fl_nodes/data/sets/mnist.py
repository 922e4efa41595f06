"""MNIST and the sets in its format."""

import hashlib
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from ..download import Progress, cache_folder, download_once
from ..samples import DataError, DataSet, Samples, image_set
from ..source import DataSource
from .idx import find_idx, read_idx

FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
SAMPLE_FOLDER = Path(__file__).parents[1] / "mnist_sample"

_TRAINING_LABELS_SHA256 = {
    "b88a12d009d17b4d07365a301a7eb6df858286c159dd6f425034b813c819ac02": "mnist-sample",
    "1feba77c54802fa5339a11837ea4b2866434b83314ec45192930f1df69120c13": "mnist",
    "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7": "fashion-mnist",
}


class Mnist(DataSource):
    """Handwritten digits, 60,000 + 10,000.

    Source: LeCun, Cortes and Burges, "The MNIST database of handwritten digits".
    """

    name: ClassVar[str] = "mnist"
    # Of the original training pixels, from 0 to 255.
    mean_and_std: ClassVar[tuple[float, float]] = 33.32, 78.57
    url: ClassVar[str] = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    md5s: ClassVar[tuple[str, ...]] = (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )

    def fetch(self, progress: Progress) -> Path:
        folder = cache_folder() / self.name
        for name, md5 in zip(FILES, self.md5s, strict=True):
            download_once(self.url + name, md5, folder / name, progress)
        return folder

    def shape(self, path: Path) -> DataSet:
        paths = [find_idx(path, name) for name in FILES]
        train, test = _read_samples(*paths[:2]), _read_samples(*paths[2:])
        # The sets' files have the same names, so a wrong folder would give wrong numbers in silence.
        held = _TRAINING_LABELS_SHA256.get(hashlib.sha256(train.y.astype(np.uint8).tobytes()).hexdigest())
        if held not in (None, self.name):
            raise DataError("data.name", f"{path} holds {held}, not {self.name}")
        return DataSet(train, test, 10, self.mean_and_std[:1], self.mean_and_std[1:])


class MnistSample(Mnist):
    """8,000 training and 2,000 test images of MNIST. Ships in the package."""

    name = "mnist-sample"

    def fetch(self, progress: Progress) -> Path:
        return SAMPLE_FOLDER


class FashionMnist(Mnist):
    """Clothes, 60,000 + 10,000.

    Source: Xiao, Rasul and Vollgraf, "Fashion-MNIST", 2017.
    """

    name = "fashion-mnist"
    mean_and_std = 72.94, 90.02
    url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    md5s = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )


_EMNIST_CLASSES = {"byclass": 62, "bymerge": 47, "balanced": 47, "letters": 26, "digits": 10, "mnist": 10}


@dataclass(frozen=True)
class Emnist(DataSource):
    """Handwritten digits and letters, in six splits.

    Source: Cohen, Afshar, Tapson and van Schaik, "EMNIST", 2017.
    """

    split: Literal["byclass", "bymerge", "balanced", "letters", "digits", "mnist"] = "digits"
    default_model = "cnn"

    def fetch(self, progress: Progress) -> Path:
        archive, md5 = cache_folder() / "emnist" / "gzip.zip", "58c8d27c78d21e728a6bc7b3cc06412e"
        download_once("https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip", md5, archive, progress)
        return archive

    def shape(self, path: Path) -> DataSet:
        def file(part: str) -> Path | zipfile.Path:
            name = f"emnist-{self.split}-{part}-ubyte.gz"
            return zipfile.Path(path, f"gzip/{name}") if path.is_file() else find_idx(path, name)

        def upright(part: str) -> Samples:
            x, y = _read_samples(file(f"{part}-images-idx3"), file(f"{part}-labels-idx1"))
            return Samples(x.swapaxes(2, 3), y - (self.split == "letters"))  # Only letters count from 1.

        return image_set(upright("train"), upright("test"), _EMNIST_CLASSES[self.split])


def _read_samples(images_path: Path | zipfile.Path, labels_path: Path | zipfile.Path) -> Samples:
    images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
    if images.shape != (len(labels), 28, 28):
        raise DataError("data.path", f"{images_path} has shape {images.shape}, not ({len(labels)}, 28, 28)")
    return Samples(images[:, np.newaxis], labels.astype(np.int64))
