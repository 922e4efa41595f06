"""What the server does with its own data: it scores each global model, and runs models for the task's rules."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from fedwitness.chaincode.records import GlobalModel, SiloScore

from ..data.samples import DataSet, Samples
from ..defenses.base import RuleFailed, Vector
from ..defenses.server_data import Runner
from ..learning.engine import Engine, Hyperparameters, Score
from ..learning.runner import EngineRunner
from ..objectives.metrics import Metric, MetricContext
from ..randomness import generator
from ..weights import Weights
from .state import StateStore


@dataclass(frozen=True)
class Measurement:
    """A global model's score on the test set, and the columns of the scenario's own metrics."""

    score: Score
    columns: dict[str, float | None]
    seconds: float

    @classmethod
    def at_silos(cls, score: SiloScore | None, seconds: float = 0) -> "Measurement":
        """Take the silos' figures as the score."""
        figures = dict(score.figures) if score else {}
        return cls(Score(figures.pop("accuracy", None), figures.pop("loss", None), figures), {}, seconds)


@dataclass(frozen=True)
class ServerEvaluator:
    """Runs models on the server's data. Not thread-safe."""

    engine: Engine
    data: DataSet
    #: The task's public seed.
    seed: str
    metrics: Sequence[tuple[str, Metric]] = ()
    #: The samples that the server trains on, and those that each rule scores on, by its label.
    root: Samples | None = None
    rule_samples: Mapping[str, Samples] = field(default_factory=dict)
    evaluate_every: int = 1
    #: What the metrics remember.
    state: StateStore = field(default_factory=StateStore)
    #: The most threads on which the engine may score the test set.
    threads: int = 1

    def measure(self, weights: Weights, round_id: int, is_last: bool) -> Measurement:
        """Score the model that a round gave."""
        started, is_due = time.monotonic(), is_last or round_id % self.evaluate_every == 0
        self.engine.set_parameters(weights)
        weights = weights if self.metrics else {}  # Scoring takes long, and the engine has its own copy.
        score = self.engine.evaluate(self.data.test, self.threads, all_metrics=True) if is_due else Score()
        columns: dict[str, float | None] = {}
        self.state.recall(round_id)
        for name, metric in self.metrics:
            context = MetricContext(round_id, copy.deepcopy(weights), self.data, self.engine.evaluate)
            try:
                for column, value in metric(context).items():
                    if not (value is None or isinstance(value, Real)):
                        raise TypeError(f"{column!r} must be a number, not {type(value).__name__}")
                    while column in columns:  # Two backdoors, say.
                        column += "_next"
                    columns[str(column)] = None if value is None else float(value)
            except (Exception, SystemExit) as error:
                raise RuleFailed(f"measuring {name} failed: {type(error).__name__}: {error}") from error
        self.state.keep(round_id)
        return Measurement(score, columns, time.monotonic() - started)

    def evaluate(self, label: str, weights: Weights) -> Score:
        """Score a model on the samples of the rule `label`."""
        if label not in self.rule_samples:
            raise ValueError("it has no samples to score on. Give it root_samples or server_samples")
        self.engine.set_parameters(weights)
        return self.engine.evaluate(self.rule_samples[label])

    def run_models(self, measure: Callable[[Runner], Vector]) -> Vector:
        return measure(EngineRunner(self.engine, self.data))

    def train(self, base: Weights, global_record: GlobalModel) -> Weights:
        """Train from `base` on the root samples, as the round asks its clients to."""
        assert self.root is not None
        rng = generator(self.seed, global_record.round_id, global_record.node_id, "root")
        self.engine.set_parameters(base)
        self.engine.train(self.root, Hyperparameters.read(global_record.hyperparameters), rng)
        return self.engine.get_parameters()
