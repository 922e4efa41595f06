"""A user's own arrays."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.chaincode.records import Targets

from ..samples import DataError, DataSet, Samples, image_set, sensor_set, split, table_set
from ..source import DataSource
from ..targets import MAX_TOKENS
from .classes import numbered_set, whole_labels

MAX_UNPACKED_BYTES = 8 * 2**30
_SMALLEST_IMAGE_SIDE = 8
_MOST_SENSORS = 16


@dataclass(frozen=True)
class Npz(DataSource):
    """Your own .npz file, with x_train, y_train, x_test and y_test, or with x and y.

    groups_train and groups_test, or groups, may say whose each sample is. `layout` says what an x with three axes
    holds, where its shape does not. The labels that occur are numbered from 0, unless `renumber` is false.
    `vocabulary` says that x holds token numbers, and how many different ones there are.
    """

    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.2
    layout: Literal["images", "sensors"] | None = None
    renumber: bool = True
    vocabulary: Annotated[int, Field(ge=2, le=MAX_TOKENS)] | None = None
    possible_targets = ("classes", "numbers", "labels", "tokens")

    def shape(self, path: Path) -> DataSet:
        targets = self.wanted_targets
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
        with np.load(path, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            are_one_hot = []

            def samples(suffix: str) -> Samples:
                if not {f"x{suffix}", f"y{suffix}"} <= names.keys():
                    raise DataError("data.path", f"{path} holds {file.files}, but no x{suffix} and y{suffix}")
                groups = file[names[f"groups{suffix}"]] if f"groups{suffix}" in names else None
                y = file[names[f"y{suffix}"]]
                are_one_hot.append(y.ndim == 2 and y.shape[1] > 1)
                return Samples(file[names[f"x{suffix}"]], whole_labels(y) if targets == "classes" else y, groups)

            if "x" in names and (unread := sorted(names.keys() & {"x_train", "x_test"})):
                problem = f"{path} holds {names['x']} beside {names[unread[0]]}, which would not be read"
                raise DataError("data.path", f"{problem}. Keep x and y, or x_train, y_train, x_test and y_test.")
            train, test = (
                split(samples(""), self.test_fraction, self.wanted_test_samples)
                if "x" in names
                else (samples("_train"), samples("_test"))
            )
        make, train, test = self._by_layout(train, test)
        if targets != "classes":
            return make(train, test, 0, targets)
        # One-hot rows give each class its number themselves.
        return numbered_set(make, train, test, renumber=self.renumber and not any(are_one_hot))

    def _by_layout(self, train: Samples, test: Samples) -> tuple[Callable[..., DataSet], Samples, Samples]:
        """Return the function that makes a data set of such inputs, and the samples in the form that it takes."""
        if self.vocabulary or self.wanted_targets == "tokens":
            return self._token_set, train, test
        axes = train.x.ndim
        if self.layout == "sensors" and axes != 3:
            raise DataError("data.layout", f"sensors are (samples, steps, sensors), and x has {axes} axes")
        if axes == 3 and (self.layout or _evident_layout(train.x)) == "sensors":
            return sensor_set, train, test
        if axes in (3, 4):
            train, test = (Samples(_channels_first(part.x), part.y, part.groups) for part in (train, test))
        return image_set if axes in (3, 4) else table_set, train, test

    def _token_set(self, train: Samples, test: Samples, classes: int, targets: Targets = "classes") -> DataSet:
        return DataSet(train, test, classes, vocabulary=cast(Any, self.vocabulary or ()), targets=targets)


def _evident_layout(x: NDArray[Any]) -> str:
    """Decide whether (samples, a, b) holds grey images or windows of sensors."""
    steps, sensors = x.shape[1:]
    if x.dtype in (np.uint8, np.bool_):
        if steps == sensors or min(steps, sensors) >= _SMALLEST_IMAGE_SIDE:
            return "images"
    elif steps == sensors:
        # Sensors in different units differ far more from each other than each does from itself.
        some = x[:1000].astype(np.float64)
        if not some.mean(axis=(0, 1)).var() > 0.9 * some.var():
            return "images"
    elif steps > sensors and (sensors < _SMALLEST_IMAGE_SIDE or 2 * sensors <= min(steps, 2 * _MOST_SENSORS)):
        return "sensors"
    problem = f"samples of the shape {x.shape[1:]} may be grey images, or {steps} steps of {sensors} sensors"
    raise DataError("data.layout", f"{problem}. Set this to images or sensors. Sensors must be the last axis.")


def _channels_first(x: NDArray[Any]) -> NDArray[Any]:
    if x.ndim == 3:
        return x[:, np.newaxis]
    if x.ndim != 4:
        return x
    first, last = x.shape[1] <= 4, x.shape[3] <= 4
    if first == last:
        raise ValueError(f"in images of the shape {x.shape[1:]}, the axis of 1 to 4 channels cannot be told")
    return x if first else x.transpose(0, 3, 1, 2)
