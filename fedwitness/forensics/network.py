"""Starts a task's model for `trace`, on the training engine. A name on the ledger runs only if it is built in."""

from typing import Any, cast

import torch

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import spread
from fedwitness.fl_nodes.weights import Weights

from ..errors import InputError
from ..inference.inputs.task_format import TaskFormat
from ..inference.models import batch_size_of, building, checked_learner, declared_entry
from ..plugins.experiments import MODEL
from ..runs.timeline import Timeline
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn


class TaskNetwork:
    """A task's PyTorch model. It takes a round's weights, and adds the frozen and tied tensors itself."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    @property
    def module(self) -> torch.nn.Module:
        return cast(torch.nn.Module, self._engine.state.module)

    def set_parameters(self, weights: Weights) -> None:
        self._engine.set_parameters(weights)

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, self._engine.logits(inputs))


def built_in_entry(timeline: Timeline, stored: Scenario | None) -> PlugIn:
    """Return the task's built-in model with its parameters, which an early ledger leaves to the `stored` scenario."""
    spec = timeline.task.model
    if spec.name not in MODEL.built_in:
        advice = "Name it with --model FILE.py:FUNCTION, or a scenario that has it with --scenario."
        if stored:
            advice = f"Name it with `trace --model`, or trust the run with --scenario {timeline.folder.scenario}"
        raise InputError(f"the model {spec.name!r:.80} is not built in. {advice}")
    is_early = stored and not spec.structure and stored.model.name == spec.name
    return declared_entry(spec.name, stored.model.parameters if stored and is_early else spec.parameters)


def start_network(timeline: Timeline, model: Any, task: TaskFormat, inputs: Samples, notes: list[str]) -> TaskNetwork:
    """Build the model, and check that it is the task's. `inputs` stand in for the run's data in its trial."""
    spec, trial = timeline.task.model, spread(inputs, 2)
    with building():
        tokens: Any = task.vocabulary_size or ()
        data = task.data or DataSet(trial, trial, task.encoding.classes, vocabulary=tokens)
        learner = checked_learner(spec, model, data, batch_size_of(timeline), notes)
        engine = learner.engine_for(spec, lambda file: timeline.file(file.sha256, timeline.task.node_id))
    if not hasattr(engine, "state"):
        raise InputError("trace follows the gradients of a PyTorch model, and this is a Keras model or an own learner")
    return TaskNetwork(engine)
