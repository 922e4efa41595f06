"""Makes up a few rows in an agreed encoding, on which a server with no data builds and tries its model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Encoding, Targets

from ..samples import DataSet, Samples

_ROWS = 64


def stand_in(encoding: Encoding, targets: Targets) -> DataSet:
    """Return a data set with exactly this encoding. Its rows are noise, so no score on them means anything."""
    rng, outputs = np.random.default_rng(0), encoding.classes
    y: NDArray[Any]
    if targets == "classes":
        y = np.arange(_ROWS) % outputs
    elif targets == "numbers":
        y = rng.normal(encoding.target_mean, encoding.target_std, (_ROWS, outputs))
    else:
        y = rng.integers(2, size=(_ROWS, outputs))
    rows = Samples(rng.standard_normal((_ROWS, len(encoding.feature_mean)), np.float32), y)
    return DataSet(rows, rows, targets=targets, **encoding.model_dump())
