"""What the server does with its own data: it scores each global model, and may train one of its own."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from ..data.samples import DataSet, Samples
from ..defenses.pipeline import RuleFailed
from ..learning.engine import Engine, Hyperparameters, Score
from ..objectives.metrics import Metric, MetricContext, target_halves
from ..weights import Weights
from .state import StateStore


@dataclass(frozen=True)
class ServerData:
    engine: Engine
    data: DataSet
    metrics: Sequence[tuple[str, Metric]] = ()
    root: Samples | None = None
    evaluate_every: int = 1
    state_store: StateStore = field(default_factory=StateStore)
    #: With more than one, a model is scored before the next round opens, and not while its clients train.
    threads: int = 1

    def measure(self, weights: Weights, round_id: int, is_last: bool) -> dict[str, Any]:
        started = time.monotonic()
        self.engine.set_parameters(weights)
        score = (
            self.engine.evaluate(self.data.test, self.threads)
            if is_last or round_id % self.evaluate_every == 0
            else Score()
        )
        extra: dict[str, float | None] = {}
        self.state_store.recall(round_id)
        for name, metric in self.metrics:
            copies = {key: values.copy() for key, values in weights.items()}
            try:
                for column, value in metric(MetricContext(round_id, copies, self.data, self.engine.evaluate)).items():
                    if not (value is None or isinstance(value, Real)):
                        raise TypeError(f"{column!r} must be a number, not {type(value).__name__}")
                    while column in extra:  # Two backdoors, say.
                        column += "_next"
                    extra[str(column)] = None if value is None else float(value)
            except (Exception, SystemExit) as error:
                raise RuleFailed(f"measuring {name} failed: {type(error).__name__}: {error}") from error
        self.state_store.keep(round_id)
        return asdict(score) | {"metrics": extra, "seconds_evaluation": time.monotonic() - started}

    def target_loss(self, target: int, weights: Weights) -> float | None:
        self.engine.set_parameters(weights)
        return self.engine.evaluate(target_halves(self.data, target)[1]).loss

    def root_model(self, base: Weights, settings: Hyperparameters, rng: np.random.Generator) -> Weights:
        assert self.root is not None
        self.engine.set_parameters(base)
        self.engine.train(self.root, settings, rng)
        return self.engine.get_parameters()
