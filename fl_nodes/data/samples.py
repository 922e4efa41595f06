"""Labelled samples, as they are stored. The engine standardises them."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


class DataError(Exception):
    """The data cannot be read or shared out as asked. `key` is the setting to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True, eq=False)
class Samples:
    """Images in `x`, as (samples, channels, height, width) from 0 to 255. Class numbers in `y`."""

    x: NDArray[Any]
    y: NDArray[np.int64]

    def __post_init__(self) -> None:
        if len(self.x) != len(self.y):
            raise ValueError(f"there are {len(self.x)} inputs but {len(self.y)} labels")

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | NDArray[Any]) -> "Samples":
        return Samples(self.x[index], self.y[index])


@dataclass(frozen=True, eq=False)
class DataSet:
    train: Samples
    test: Samples
    classes: int
    mean: float
    std: float

    def digest(self) -> str:
        """Tells whether two runs read the same data, however its files were packed."""
        digest = hashlib.sha256()
        for array in self.train.x, self.train.y, self.test.x, self.test.y:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
