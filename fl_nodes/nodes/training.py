"""One client's training in one round, however often an attack asks for it."""

from collections.abc import Sequence

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..learning.engine import Engine, Hyperparameters, Score
from ..learning.validation import validated
from ..weights import Weights, update_of, with_update


class Training:
    """`trained` and `score` are those of the last call."""

    def __init__(
        self,
        engine: Engine,
        base: Weights,
        tensors: Sequence[Tensor],
        settings: Hyperparameters,
        rng: np.random.Generator,
    ) -> None:
        self._engine = engine
        self._base = base
        self._tensors = tensors
        self._settings = settings
        self._rng = rng
        self.trained = base
        self.score = Score()

    def __call__(
        self, samples: Samples, hyperparameters: Hyperparameters | None = None, start: Weights | None = None
    ) -> Weights:
        self._engine.set_parameters(first := self._base if start is None else self.model(start))
        self.score = self._engine.train(samples, hyperparameters or self._settings, self._rng)
        self.trained = validated(self._engine.get_parameters(), first, self._tensors)
        return update_of(self.trained, self._base, self._tensors)

    def model(self, update: Weights) -> Weights:
        return with_update(self._base, update, self.trained, self._tensors)
