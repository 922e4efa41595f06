"""Gives a rule the server's data, and notes all that it learns, for the audit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedwitness.chaincode.records import Task

from ..learning.engine import Score
from ..randomness import generator, seed_libraries
from ..weights import Weights, is_finite, unflatten
from .base import Models, NoServerData, Vector
from .server_data import Runner, as_recorded

if TYPE_CHECKING:
    from .pipeline import PipelineRun


@dataclass(frozen=True)
class ServerAccess:
    """One rule's `context.server_data`."""

    run: "PipelineRun"
    task: Task
    label: str
    has_root: bool

    def model(self, update: Vector | None, client: str | None) -> Weights:
        run, inputs = self.run, self.run.inputs
        with np.errstate(over="ignore"):
            trained = unflatten(run.origin if update is None else run.origin + update, self.task.model.tensors)
        return (inputs.base if client is None else run.model_of(client)) | trained

    def run_models(self, measure: Callable[[Models], Vector]) -> Vector:
        evaluator = self.run.inputs.evaluator
        assert evaluator
        found = np.array(evaluator.run_models(lambda runner: measure(_Models(self, runner))), np.float64, order="C")
        if not is_finite(found):
            raise ValueError("what run_models measured holds NaN or infinity")
        self.run.outcome.measurements.append(found.copy())
        self._seed_libraries()
        return found

    def evaluate(self, update: Vector | None = None, client: str | None = None) -> Score:
        run, inputs, model = self.run, self.run.inputs, self.model(update, client)
        assert inputs.evaluator
        run.outcome.scores.append(score := as_recorded(inputs.evaluator.evaluate(self.label, model)))
        self._seed_libraries()
        return score

    def train(self) -> Vector:
        if not self.has_root:
            return NoServerData().train()
        is_trained, update = self.run.outcome.root_model is not None, self.run.root_update
        if not is_trained:
            self._seed_libraries()
        return update

    def _seed_libraries(self) -> None:
        """Running a model draws on the global generators, and a replay runs none."""
        purpose = f"{self.label}/server-data/{len(self.run.outcome.scores) + len(self.run.outcome.measurements)}"
        seed_libraries(generator(self.task.cohort_rule.seed, self.run.inputs.round_id, "libraries", purpose))


@dataclass(frozen=True)
class _Models:
    """What a rule's `measure` is given."""

    server_data: ServerAccess
    runner: Runner

    def noise(self, count: int, rng: np.random.Generator) -> Iterator[Vector]:
        return self.runner.noise(count, rng)

    def logits(self, inputs: Vector, update: Vector | None = None, client: str | None = None) -> Vector:
        return self.runner.logits(self.server_data.model(update, client), inputs)
