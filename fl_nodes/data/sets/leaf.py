"""LEAF's six sets, in the JSON that its scripts write. Each user is a group."""

import gzip
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..download import Progress
from ..samples import DataError, DataSet, Samples, image_set, table_set
from ..source import DataSource
from .classes import numbered_set
from .text import encode, vocabulary_of, words

# One user's x and y as the file has them -> the inputs and labels to keep
_Convert = Callable[[list[Any], list[Any]], tuple[Any, Any]]


class _Leaf(DataSource):
    def fetch(self, progress: Progress) -> Path:
        raise DataError(
            "data.path",
            "LEAF's sets have no download. Make one with the scripts of https://github.com/TalwalkarLab/leaf, "
            "and name the folder that holds its train/ and test/.",
        )


@dataclass(frozen=True)
class _Split:
    x: list[Any]
    y: list[Any]
    users: NDArray[np.str_]

    def samples(self, x: NDArray[Any] | None = None, y: Any = None) -> Samples:
        return Samples(
            np.asarray(self.x) if x is None else x,
            np.asarray(self.y if y is None else y, np.int64),
            self.users,
        )


def _read(path: Path, convert: _Convert) -> tuple[_Split, _Split]:
    splits = []
    for name in "train", "test":
        xs, ys, users = [], [], []
        for user, data in _users(path / name):
            x, y = convert(data["x"], data["y"])  # Not num_samples, which some of LEAF's scripts get wrong.
            xs += list(x)
            ys += list(y)
            users += [user] * len(y)
        splits.append(_Split(xs, ys, np.array(users)))
    return splits[0], splits[1]


def _users(folder: Path) -> Iterator[tuple[str, Any]]:
    # A shard that is there both packed and unpacked counts once.
    shards = {
        path.name.removesuffix(".gz"): path for end in ("json.gz", "json") for path in folder.glob(f"[!.]*.{end}")
    }
    if not shards:
        raise DataError("data.path", f"{folder} holds no .json or .json.gz file")
    for _, path in sorted(shards.items()):
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield from json.load(file)["user_data"].items()


class Femnist(_Leaf):
    """Handwritten digits and letters by writer, 62 classes. Inverted, so that the background is 0.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    default_model = "cnn"

    def shape(self, path: Path) -> DataSet:
        def convert(x: list[Any], y: list[Any]) -> tuple[Any, Any]:
            return np.rint(255 * (1 - np.asarray(x, np.float32))).astype(np.uint8).reshape(len(y), 1, 28, 28), y

        train, test = _read(path, convert)
        return image_set(train.samples(), test.samples(), 62)


@dataclass(frozen=True)
class Synthetic(_Leaf):
    """Generated tasks with 60 features and 5 classes. Those that occur are numbered from 0, unless `renumber` is false.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    renumber: bool = True

    def shape(self, path: Path) -> DataSet:
        train, test = _read(path, lambda x, y: (np.asarray(x, np.float32), y))
        return numbered_set(table_set, train.samples(), test.samples(), renumber=self.renumber)


class Shakespeare(_Leaf):
    """The character that follows 80 others, by speaking role.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    default_model = "lstm"

    def shape(self, path: Path) -> DataSet:
        train, test = _read(path, lambda x, y: (x, y))
        return _next_token_set(train, test, vocabulary_of([train.y, *train.x], 1000), length=80)


class Reddit(_Leaf):
    """The last word of each run of ten, from those before it, by author. LEAF's own task scores every word.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    default_model = "lstm"

    def shape(self, path: Path) -> DataSet:
        def convert(comments: list[Any], targets: list[Any]) -> tuple[Any, Any]:
            pairs = [
                (chunk[:count], following[count - 1])
                for chunks, target in zip(comments, targets, strict=True)
                for chunk, following in zip(chunks, target["target_tokens"], strict=True)
                # Or most answers would be the end of the comment.
                if (count := sum(token not in ("<PAD>", "<EOS>") for token in following))
            ]
            return [x for x, _ in pairs], [y for _, y in pairs]

        train, test = _read(path, convert)
        return _next_token_set(train, test, vocabulary_of([train.y, *train.x], 10_000), length=10)


def _next_token_set(train: _Split, test: _Split, vocabulary: list[str], length: int) -> DataSet:
    """An answer outside the vocabulary is left out, since predicting "unknown" would count as right."""

    def samples(part: _Split) -> Samples:
        y = encode(([token] for token in part.y), vocabulary, 1)[:, 0].astype(np.int64)
        return Samples(encode(part.x, vocabulary, length)[y > 1], y[y > 1], part.users[y > 1])

    return DataSet(samples(train), samples(test), len(vocabulary), vocabulary=vocabulary)


class Sent140(_Leaf):
    """Whether a tweet is positive, by author.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    default_model = "text-cnn"

    def shape(self, path: Path) -> DataSet:
        parts = _read(path, lambda x, y: ([words(tweet[4]) for tweet in x], y))
        vocabulary = vocabulary_of(parts[0].x, 20_000)
        train, test = (part.samples(encode(part.x, vocabulary, 25)) for part in parts)
        return DataSet(train, test, 2, vocabulary=vocabulary)


@dataclass(frozen=True)
class Celeba(_Leaf):
    """Whether a face smiles, by person. `images` is the pictures' folder, relative to `path`.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    images: str = "raw/img_align_celeba"
    default_model = "cnn"

    def shape(self, path: Path) -> DataSet:
        from PIL import Image

        def pixels(name: str) -> NDArray[np.uint8]:
            with Image.open(path / self.images / Path(name).name) as image:
                return np.asarray(image.convert("RGB").resize((84, 84))).transpose(2, 0, 1)

        train, test = _read(path, lambda x, y: ([pixels(name) for name in x], y))
        return image_set(train.samples(), test.samples(), 2)
