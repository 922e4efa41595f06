"""Reads LEAF's six sets from the JSON that its scripts write. Each user is a group."""

import gzip
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..download import Progress
from ..samples import DataError, DataSet, Samples, image_set, table_set
from ..source import DataSource
from .classes import numbered_set, whole_labels
from .text import next_token_set, shifted
from .tokens import TokenTable, words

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
    possible_targets = ("classes", "numbers", "labels")

    def shape(self, path: Path) -> DataSet:
        train, test = _read(path, lambda x, y: (np.asarray(x, np.float32), y))
        if self.wanted_targets != "classes":
            parts = [Samples(np.asarray(part.x), np.asarray(part.y), part.users) for part in (train, test)]
            return table_set(parts[0], parts[1], 0, self.wanted_targets)
        parts = [part.samples(y=whole_labels(np.asarray(part.y))) for part in (train, test)]
        return numbered_set(table_set, parts[0], parts[1], renumber=self.renumber)


class Shakespeare(_Leaf):
    """The character that follows 80 others, by speaking role. Under next-token, every character of a role's text.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    default_model = "lstm"
    possible_targets = ("classes", "tokens")

    def shape(self, path: Path) -> DataSet:
        if self.wanted_targets == "tokens":
            return _every_token_set([_with_last(part) for part in _read(path, _separate_windows)], size=1000, length=80)
        return _last_token_set(_read(path, lambda x, y: (x, y)), size=1000, length=80)


class Reddit(_Leaf):
    """The last word of each run of ten, from those before it, by author. Under next-token, every word.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    default_model = "lstm"
    possible_targets = ("classes", "tokens")

    def shape(self, path: Path) -> DataSet:
        if self.wanted_targets == "tokens":
            parts = _read(path, partial(_runs_of_words, skipped=("<PAD>",)))
            return _every_token_set([_with_last(part) for part in parts], size=10_000, length=10)
        # With <EOS>, most answers would be the end of the comment.
        return _last_token_set(_read(path, partial(_runs_of_words, skipped=("<PAD>", "<EOS>"))), size=10_000, length=10)


def _last_token_set(parts: Sequence[_Split], size: int, length: int) -> DataSet:
    """Make a data set whose class is the token that follows a text, with a vocabulary of that `size`.

    An answer outside the vocabulary is left out, since predicting "unknown" would count as right.
    """
    table = TokenTable()
    texts, answers = [table.add(part.x) for part in parts], [table.add([part.y]).codes for part in parts]
    numbers = table.numbers(vocabulary := table.vocabulary([texts[0].codes, answers[0]], size))
    train, test = (
        part.samples(x.rows(numbers, length), numbers[y]).only(numbers[y] > 1)
        for part, x, y in zip(parts, texts, answers, strict=True)
    )
    return DataSet(train, test, len(vocabulary), vocabulary=vocabulary)


def _every_token_set(parts: Sequence[_Split], size: int, length: int) -> DataSet:
    """Make a data set for next-token, with a vocabulary of that `size`."""
    rows, vocabulary = _numbered(parts, size, length + 1)
    train, test = (shifted(own, part.users) for own, part in zip(rows, parts, strict=True))
    return next_token_set(train, test, vocabulary)


def _numbered(parts: Sequence[_Split], size: int, length: int) -> tuple[list[NDArray[np.int32]], list[str]]:
    """Return each part's texts as rows of token numbers, and the vocabulary of the first."""
    table = TokenTable()
    texts = [table.add(part.x) for part in parts]
    numbers = table.numbers(vocabulary := table.vocabulary([texts[0].codes], size))
    return [own.rows(numbers, length) for own in texts], vocabulary


def _with_last(part: _Split) -> _Split:
    """Add to each text the token that follows it."""
    return replace(part, x=[[*x, y] for x, y in zip(part.x, part.y, strict=True)])


def _separate_windows(windows: list[str], following: list[str]) -> tuple[list[str], list[str]]:
    """Keep the windows that follow on from each other. LEAF writes one for every character, moved along by one."""
    kept: list[int] = []
    for n, window in enumerate(windows):
        continues = n > 0 and window == windows[n - 1][1:] + following[n - 1]
        if not continues or n - kept[-1] >= len(window):
            kept.append(n)
    return [windows[n] for n in kept], [following[n] for n in kept]


def _runs_of_words(comments: list[Any], targets: list[Any], skipped: tuple[str, ...]) -> tuple[Any, Any]:
    """Return each run of Reddit's words and the word that follows it, without the `skipped` tokens at its end."""
    pairs = [
        (chunk[:count], following[count - 1])
        for chunks, target in zip(comments, targets, strict=True)
        for chunk, following in zip(chunks, target["target_tokens"], strict=True)
        if (count := sum(token not in skipped for token in following))
    ]
    return [x for x, _ in pairs], [y for _, y in pairs]


class Sent140(_Leaf):
    """Whether a tweet is positive, by author. Under next-token, its words.

    Source: Caldas et al., "LEAF: A Benchmark for Federated Settings", 2018.
    """

    default_model = "text-cnn"
    possible_targets = ("classes", "tokens")

    def shape(self, path: Path) -> DataSet:
        parts = _read(path, lambda x, y: ([words(tweet[4]) for tweet in x], y))
        if self.wanted_targets == "tokens":
            return _every_token_set(parts, size=20_000, length=25)
        rows, vocabulary = _numbered(parts, size=20_000, length=25)
        train, test = map(_Split.samples, parts, rows)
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
