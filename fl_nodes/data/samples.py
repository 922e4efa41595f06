"""Labelled samples as they are stored, and how a data set turns them into a model's inputs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Targets

MAX_CLASSES = 100_000


class DataError(Exception):
    """The data cannot be read or shared out as asked. `key` is the setting to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True, eq=False)
class Samples:
    """`x` holds images as (samples, channels, height, width), sensors as (samples, steps, sensors), rows of
    features, or rows of token numbers.

    `y` holds class numbers from 0. `groups` may say whose each sample is. It unpacks as `x, y = samples`.
    """

    x: NDArray[Any]
    y: NDArray[np.int64]
    groups: NDArray[Any] | None = None

    def __post_init__(self) -> None:
        if len(self.x) != len(self.y) or (self.groups is not None and len(self.groups) != len(self.y)):
            raise ValueError(f"there are {len(self.x)} inputs, but not as many labels or groups")

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | NDArray[Any]) -> "Samples":
        return Samples(self.x[index], self.y[index])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.x, self.y))


@dataclass(frozen=True, eq=False)
class DataSet:
    """Inputs are standardised by `mean` and `std`, each one number or one for each channel.

    With a `vocabulary`, `x` holds places in it instead: 0 is padding, and 1 any other word.
    """

    train: Samples
    test: Samples
    classes: int
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    vocabulary: Sequence[str] = ()
    #: What each feature and each class stands for, where that depends on what the file holds.
    meaning: Sequence[str] = ()
    #: By which `x` has been standardised already: one for each feature of a table, or for each sensor.
    feature_mean: Sequence[float] = ()
    feature_std: Sequence[float] = ()
    #: The classes as a table spells them, and its own marks for a missing value.
    class_names: Sequence[str] = ()
    missing_marks: Sequence[str] = ()
    #: Sentences that say what the reader did to the data, such as filling its gaps.
    notes: Sequence[str] = ()
    #: What `y` holds. `classes` is always the width of a model's output: classes, numbers, labels or tokens.
    targets: Targets = "classes"
    #: Under `numbers`: by which `y` is standardised for training. Metrics are in its own units.
    target_mean: Sequence[float] = ()
    target_std: Sequence[float] = ()

    def __post_init__(self) -> None:
        if not 2 <= self.classes <= MAX_CLASSES:
            raise ValueError(f"there must be 2 to {MAX_CLASSES} classes, not {self.classes}")
        for name, (x, y) in ("training", self.train), ("test", self.test):
            if not len(y) or x.ndim < 2 or x.shape[1:] != self.input_shape:
                raise ValueError(f"the {name} inputs have the shape {x.shape}: none, or not like the others")
            if y.ndim != 1 or y.dtype.kind not in "iu" or y.min() < 0 or y.max() >= self.classes:
                raise ValueError(f"the {name} labels must be whole numbers from 0 to {self.classes - 1}")
            if x.dtype.kind not in "biuf" or (x.dtype.kind == "f" and not np.isfinite(x).all()):
                raise ValueError(f"the {name} inputs must all be finite numbers")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    def inputs(self, samples: Samples) -> NDArray[Any]:
        """A fresh array, as a model takes it."""
        if self.vocabulary:
            return samples.x.astype(np.int64, order="C")
        inputs = samples.x.astype(np.float32, order="C")
        by_channel = (-1,) + (1,) * (inputs.ndim - 2)
        inputs -= np.asarray(self.mean, np.float32).reshape(by_channel)
        inputs /= np.asarray(self.std, np.float32).reshape(by_channel)
        return inputs

    def digest(self) -> str:
        """Tells whether two runs read the same data, however its files were packed."""
        digest = hashlib.sha256()
        for array in *self.train, *self.test:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def image_set(train: Samples, test: Samples, classes: int) -> DataSet:
    """Standardised by each channel's mean and deviation over the training images."""
    means, squares = np.zeros((2, train.x.shape[1]))
    for start in range(0, len(train), 1000):
        pixels = train.x[start : start + 1000].astype(np.float64)
        means += pixels.mean(axis=(2, 3)).sum(axis=0) / len(train)
        squares += np.square(pixels).mean(axis=(2, 3)).sum(axis=0) / len(train)
    deviations = np.sqrt(np.maximum(squares - means**2, 0))
    return DataSet(train, test, classes, means.tolist(), np.where(deviations > 0, deviations, 1).tolist())


def table_set(train: Samples, test: Samples, classes: int, meaning: Sequence[str] = ()) -> DataSet:
    """Each feature standardised by its mean and deviation over the training rows."""
    return _standardised(train, test, classes, meaning, train.x)


def sensor_set(train: Samples, test: Samples, classes: int) -> DataSet:
    """Windows of (steps, sensors), each sensor standardised over all steps of the training windows."""
    return _standardised(train, test, classes, (), train.x.reshape(-1, train.x.shape[-1]))


def _standardised(train: Samples, test: Samples, classes: int, meaning: Sequence[str], rows: NDArray[Any]) -> DataSet:
    with np.errstate(over="ignore", invalid="ignore"):  # The checks of the result name the cause.
        mean = rows.mean(axis=0, dtype=np.float64)
        deviation = rows.std(axis=0, dtype=np.float64, mean=mean[np.newaxis])
        # Not by the deviation, which rounding makes more than 0 for a constant such as 0.1.
        std = np.where((rows != rows[:1]).any(axis=0) & (deviation > 0), deviation, 1)
        train, test = (
            Samples(np.divide(x - mean, std, out=np.empty(x.shape, np.float32)), y, groups)
            for x, y, groups in ((part.x, part.y, part.groups) for part in (train, test))
        )
    scaling = {"feature_mean": mean.ravel().tolist(), "feature_std": std.ravel().tolist()}
    return DataSet(train, test, classes, meaning=meaning, **scaling)


def split_rows(counts: Sequence[int], test_fraction: float) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The training rows and the test rows of files with these numbers of rows, joined in order.

    They are the same for every seed, so that runs can be compared. A test row is one too when its file is read alone,
    so a server that reads all silos' files scores on no row that a silo trains on.
    """
    total = sum(counts)
    due = np.diff(np.rint(np.cumsum([0, *counts]) / max(1, total) * max(1, round(test_fraction * total))))
    cuts = [min(int(cut), max(1, round(test_fraction * count))) for cut, count in zip(due, counts, strict=True)]
    if sum(cuts) >= total:
        raise DataError("data.test_fraction", f"holding out {sum(cuts)} of {total} samples leaves none to train on")
    is_test = np.zeros(total, bool)
    for start, count, cut in zip(np.cumsum([0, *counts]), counts, cuts, strict=False):
        is_test[start + np.random.RandomState(0).permutation(count)[:cut]] = True
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)


def split(samples: Samples, test_fraction: float) -> tuple[Samples, Samples]:
    train, test = (
        Samples(samples.x[rows], samples.y[rows], None if samples.groups is None else samples.groups[rows])
        for rows in split_rows([len(samples)], test_fraction)
    )
    return train, test
