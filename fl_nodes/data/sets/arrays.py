"""A user's own arrays."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..samples import DataError, DataSet, Samples, image_set, sensor_set, split, table_set
from ..source import DataSource
from .classes import numbered_set

MAX_UNPACKED_BYTES = 8 * 2**30
_SMALLEST_IMAGE_SIDE = 8
_MOST_SENSORS = 16


@dataclass(frozen=True)
class Npz(DataSource):
    """Your own .npz file, with x_train, y_train, x_test and y_test, or with x and y.

    groups_train and groups_test, or groups, may say whose each sample is. `layout` says what an x with three axes
    holds, where its shape does not. The labels that occur are numbered from 0, unless `renumber` is false.
    """

    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    layout: Literal["images", "sensors"] | None = None
    renumber: bool = True

    def shape(self, path: Path) -> DataSet:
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
                return Samples(file[names[f"x{suffix}"]], _labels(y), groups)

            if "x" in names and (unread := sorted(names.keys() & {"x_train", "x_test"})):
                problem = f"{path} holds {names['x']} beside {names[unread[0]]}, which would not be read"
                raise DataError("data.path", f"{problem}. Keep x and y, or x_train, y_train, x_test and y_test.")
            train, test = (
                split(samples(""), self.test_fraction) if "x" in names else (samples("_train"), samples("_test"))
            )
        # One-hot rows give each class its number themselves.
        renumber, axes = self.renumber and not any(are_one_hot), train.x.ndim
        if self.layout == "sensors" and axes != 3:
            raise DataError("data.layout", f"sensors are (samples, steps, sensors), and x has {axes} axes")
        if axes == 3 and (self.layout or _evident_layout(train.x)) == "sensors":
            return numbered_set(sensor_set, train, test, renumber=renumber)
        if axes in (3, 4):
            train, test = (Samples(_channels_first(part.x), part.y, part.groups) for part in (train, test))
        return numbered_set(image_set if axes in (3, 4) else table_set, train, test, renumber=renumber)


def _evident_layout(x: NDArray[Any]) -> str:
    """Whether (samples, a, b) holds grey images or windows of sensors."""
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


def _labels(y: NDArray[Any]) -> NDArray[np.int64]:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim != 1 or y.dtype.kind not in "biuf" or (y != np.round(y)).any() or (abs(y) >= 2.0**53).any():
        raise ValueError("the labels must be whole numbers from 0, or one-hot rows")
    return y.astype(np.int64)
