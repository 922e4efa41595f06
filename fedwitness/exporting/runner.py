"""Runs an exported model's weights on the engine that trained them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import UnfitModel
from fedwitness.fl_nodes.objectives.base import Objective
from fedwitness.fl_nodes.weights import Weights

from ..errors import BadSetting, InputError
from ..inference.inputs.raw import RawInputs
from ..inference.inputs.task_format import TaskFormat
from ..inference.models import building, checked_learner, declared_entry, entry_of, require_fit
from ..plugins.experiments import MODEL, OBJECTIVE
from ..plugins.files import guarded
from ..plugins.rules import declaration
from ..settings.groups import PlugIn
from .description import Description
from .weights import unfrozen

#: The built-in objective for each kind of target that can be predicted.
OBJECTIVES = {"classes": "classification", "numbers": "regression", "labels": "multi-label"}
MAX_INPUT_VALUES = 2**24
_TRIAL_ROWS = 8


@dataclass(frozen=True)
class OwnCode:
    """The model and the objective that the user has named. No other code that is not built in runs."""

    model: Any = None
    objective: Any = None


class Outputs(NamedTuple):
    """`values` are logits or, under regression, numbers in the label's units, which have no `probabilities`."""

    values: NDArray[Any]
    probabilities: NDArray[np.float32] | None


class Runner:
    """A task's model with its final weights. Creating one raises `InputError` if it cannot be built."""

    def __init__(self, description: Description, weights: Weights, own: OwnCode, notes: list[str]) -> None:
        self._task = task = description.task_format()
        require_predictable(task)
        with building():
            self._data, objective = trial_data(task), _objective(description, own.objective, notes)
            model = _built_in(task, self._data) if own.model is None else own.model
            learner = checked_learner(task.model, model, self._data, description.batch_size, notes, objective)
            self._objective: Objective = OBJECTIVE.build(objective, Objective)
            self.engine: Any = learner.engine_for(unfrozen(task.model))
            self.engine.set_parameters(weights)
        if not hasattr(self.engine, "predict"):
            raise InputError("an own learner gives no outputs. Load model.safetensors into it with your own code.")

    def __call__(self, inputs: RawInputs, rows: slice) -> Outputs:
        x, task = inputs.encoded(self._task, rows), self._task
        try:
            scores = np.concatenate(list(self.engine.predict(Samples(x, np.zeros(len(x))))))
        except UnfitModel as error:
            raise InputError(f"cannot run the model: {error}") from None
        values = self._objective.decode(scores, self._data)
        if values.shape != (len(x), task.encoding.classes):
            raise InputError(f"the objective gives outputs of the shape {values.shape[1:]}, which cannot be worded")
        return Outputs(values, None if task.targets == "numbers" else _probabilities(values, task))


def require_predictable(task: TaskFormat) -> None:
    if task.targets not in OBJECTIVES:
        raise InputError("a model under next-token has no one prediction. Load model.safetensors with your own code.")
    if np.prod(task.input_shape, dtype=float) > MAX_INPUT_VALUES:
        raise InputError(f"one input of the task has more than {MAX_INPUT_VALUES} values")


def noise(task: TaskFormat, count: int) -> NDArray[Any]:
    """Return made-up inputs as the model takes them. They are the same each time."""
    rng, shape = np.random.default_rng(0), (count, *task.input_shape)
    return (
        rng.integers(task.vocabulary_size or 1, size=shape) if task.is_text else rng.standard_normal(shape, np.float32)
    )


def trial_data(task: TaskFormat) -> DataSet:
    """Return made-up data of the task's kind, on which an engine can try its model."""
    encoding, y = task.encoding, np.arange(_TRIAL_ROWS) % task.encoding.classes
    if task.targets != "classes":
        y = (y[:, None] == np.arange(encoding.classes)) + np.array(encoding.target_mean or 0.0)
    samples = Samples(noise(task, _TRIAL_ROWS), y)
    known: dict[str, Any] = encoding.model_dump(include={"classes", "meaning", "target_mean", "target_std"})
    known["vocabulary"] = task.vocabulary_size or ()
    return DataSet(samples, samples, targets=task.targets, **known)


def _built_in(task: TaskFormat, data: DataSet) -> PlugIn:
    import torch

    if task.model.name not in MODEL.built_in:
        raise InputError(f"the model {task.model.name!r:.80} is not built in. Name it with --model FILE.py:FUNCTION.")
    entry = declared_entry(task.model.name, task.model.parameters)
    build = MODEL.bind(entry, input_shape=data.input_shape, classes=data.classes, vocabulary=data.vocabulary)
    with torch.device("meta"):  # Takes no memory, whatever sizes the folder names.
        require_fit(guarded(f"building {entry.name}", build), task.model)
    return entry


def _objective(description: Description, given: Any, notes: list[str]) -> PlugIn:
    """Return the objective that reads the model's outputs."""
    declared, usual = description.objective, OBJECTIVES[description.targets]
    if given is not None:
        entry = entry_of(given, "objective")
        digest = declaration(OBJECTIVE, entry).get("source_sha256")
        if entry.name != usual and not (declared and digest == declared.source_sha256):
            raise BadSetting("", f"--objective is not the task's, {declared.name if declared else usual!r:.80}")
        return entry
    if declared and declared.name not in OBJECTIVE.built_in:
        problem = f"objective {declared.name!r:.80} is not built in"
        if description.targets == "numbers":
            raise InputError(
                f"the {problem}, and may decode the outputs in its own way. Name it with "
                "--objective FILE.py:OBJECT or, if it defines no `encode` or `decode`, give --objective regression."
            )
        notes.append(f"The {problem}, so the outputs were read as logits. To run it, name it with --objective.")
    return PlugIn(name=usual)


def _probabilities(logits: NDArray[Any], task: TaskFormat) -> NDArray[np.float32]:
    logits = logits.astype(np.float64)
    with np.errstate(all="ignore"):
        if task.targets == "labels":
            return np.asarray(np.exp(-np.logaddexp(0, -logits)), np.float32)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True), np.float32)
