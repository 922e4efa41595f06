"""Starts a task's model for `trace`, on the training engine. A name on the ledger runs only if it is built in."""

import os
from typing import Any, cast

import torch

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import spread
from fedwitness.fl_nodes.weights import UnusableModel, Weights

from ..errors import BadSetting, InputError
from ..experiment.learner import Learner
from ..experiment.structure import structure_doubt, structure_mismatch
from ..plugins.experiments import MODEL
from ..runs.timeline import Timeline
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn
from .inputs.task_format import TaskFormat
from .models import model_entry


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
    parameters = stored.model.parameters if stored and is_early else spec.parameters
    # A file only gives first values, which the run's own replace.
    no_files = {key: os.devnull for key, value in parameters.items() if isinstance(value, str)}
    return PlugIn.check(parameters | no_files | {"name": spec.name})


def start_network(timeline: Timeline, model: Any, task: TaskFormat, inputs: Samples, notes: list[str]) -> TaskNetwork:
    """Build the model, and check that it is the task's. `inputs` stand in for the run's data in its trial."""
    spec, declared = timeline.task.model, timeline.rounds[0].global_record.record.hyperparameters.get("batch_size")
    batch_size = max(2, declared) if isinstance(declared, int) else 2  # A model may fit no larger one.
    try:
        entry, trial = model_entry(model), spread(inputs, 2)
        tokens: Any = task.vocabulary_size or ()
        data = task.data or DataSet(trial, trial, task.encoding.classes, vocabulary=tokens)
        scenario = Scenario.check({"clients": {"batch_size": batch_size}}).model_copy(update={"model": entry})
        learner = Learner(scenario, data, will_fork=False, client_sizes=[batch_size])
        if not learner.fits(spec):
            raise BadSetting("", f"{learner.spec.name} has other tensors than the task's model, {spec.name!r:.80}")
        if mismatch := structure_mismatch(learner.spec, spec):
            raise BadSetting("", mismatch)
        engine = learner.engine_for(spec, lambda file: timeline.file(file.sha256, timeline.task.node_id))
    except BadSetting as error:
        raise InputError(f"cannot build the model: {error.problem}") from None
    except (UnusableModel, ValueError) as fault:
        raise InputError(f"cannot build the model: {fault}") from None
    if not hasattr(engine, "state"):
        raise InputError("trace follows the gradients of a PyTorch model, and this is a Keras model or an own learner")
    if entry.name not in MODEL.built_in and (doubt := structure_doubt(learner.spec, spec)):
        notes.append(f"The model has the task's tensors, but may compute something else: {doubt}.")
    return TaskNetwork(engine)
