"""Runs models on random inputs, to look at them without anybody's data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.samples import DataSet, Samples
from ..weights import Weights, blocks

_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class EngineRunner:
    """Of `data` it reads only the shapes and the scaling."""

    #: A PyTorch or Keras engine. No other has `predict`.
    engine: Any
    data: DataSet

    def noise(self, count: int, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
        """Yield so many random inputs in batches: tokens, or values that reach the model as uniform from 0 to 1."""
        data, shape = self.data, self.data.input_shape
        mean, std = (np.asarray(v, np.float32).reshape(-1, *[1] * (len(shape) - 1)) for v in (data.mean, data.std))
        outputs = data.classes * (shape[0] if data.targets == "tokens" else 1)
        for batch in blocks(count, max(1, _VALUES_AT_ONCE // max(math.prod(shape), outputs))):
            size = batch.stop - batch.start, *shape
            if data.vocabulary:
                yield rng.integers(len(data.vocabulary), size=size)
            else:
                yield mean + std * rng.random(size, np.float32)

    def logits(self, weights: Weights, inputs: NDArray[Any]) -> NDArray[np.float64]:
        self.engine.set_parameters(weights)
        return np.concatenate(list(self.engine.predict(Samples(inputs, np.zeros(len(inputs))))), dtype=np.float64)
