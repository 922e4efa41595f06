"""A user's own arrays."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..samples import DataError, DataSet, Samples, image_set, split, table_set
from ..source import DataSource

MAX_UNPACKED_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Npz(DataSource):
    """Your own .npz file, with x_train, y_train, x_test and y_test, or with x and y.

    groups_train and groups_test, or groups, may say whose each sample is.
    """

    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2

    def shape(self, path: Path) -> DataSet:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
        with np.load(path, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}

            def samples(suffix: str) -> Samples:
                if not {f"x{suffix}", f"y{suffix}"} <= names.keys():
                    raise DataError("data.path", f"{path} holds {file.files}, but no x{suffix} and y{suffix}")
                groups = file[names[f"groups{suffix}"]] if f"groups{suffix}" in names else None
                return Samples(_channels_first(file[names[f"x{suffix}"]]), _labels(file[names[f"y{suffix}"]]), groups)

            train, test = (
                split(samples(""), self.test_fraction) if "x" in names else (samples("_train"), samples("_test"))
            )
        classes = int(max(train.y.max(), test.y.max())) + 1
        return (image_set if train.x.ndim == 4 else table_set)(train, test, classes)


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
    if y.ndim != 1 or y.dtype.kind not in "biuf" or (y != np.round(y)).any():
        raise ValueError("the labels must be whole numbers from 0, or one-hot rows")
    return y.astype(np.int64)
