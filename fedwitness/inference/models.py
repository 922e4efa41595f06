"""Builds a task's model on the training engine. A name on a ledger runs only if it is built in."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedwitness.chaincode.records import ModelSpec
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.weights import UnusableModel

from ..errors import BadSetting, InputError
from ..experiment.learner import Learner
from ..experiment.structure import structure_doubt, structure_mismatch
from ..plugins.experiments import MODEL
from ..plugins.object_store import SUFFIX, open_object
from ..runs.timeline import Timeline
from ..scenarios.objects import with_named_objects
from ..scenarios.overrides import anchored
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn


def entry_of(given: Any, key: str) -> PlugIn:
    """Return the entry for what the user gave as a scenario's `key`: a name, an entry, an object or its file."""
    if isinstance(given, PlugIn):
        return given
    if isinstance(given, str | os.PathLike):
        given = open_object(path.expanduser()) if (path := Path(given)).suffix == SUFFIX else os.fspath(given)
    return PlugIn.check(anchored(with_named_objects(given, key), Path.cwd(), key))


def declared_entry(name: str, parameters: Mapping[str, Any]) -> PlugIn:
    """Return the entry of a built-in model that a task declares."""
    # A file only gives first values, which the run's own replace.
    no_files = {key: os.devnull for key, value in parameters.items() if isinstance(value, str)}
    return PlugIn.check({**parameters, **no_files, "name": name})


def batch_size_of(timeline: Timeline) -> int:
    """Return the size of the batches that the task trained on. A model may fit no larger one."""
    declared = timeline.rounds[0].global_record.record.hyperparameters.get("batch_size")
    return max(2, declared) if isinstance(declared, int) else 2


def checked_learner(
    spec: ModelSpec, model: Any, data: DataSet, batch_size: int, notes: list[str], objective: PlugIn | None = None
) -> Learner:
    """Build `model` and try it on `data`. Raises `BadSetting` unless it has the task's tensors and structure."""
    entry, scenario = entry_of(model, "model"), Scenario.check({"clients": {"batch_size": batch_size}})
    scenario = scenario.model_copy(update={"model": entry, "objective": objective or scenario.objective})
    learner = Learner(scenario, data, will_fork=False, client_sizes=[batch_size])
    if not learner.fits(spec):
        raise BadSetting("", f"{learner.spec.name} has other tensors than the task's model, {spec.name!r:.80}")
    if mismatch := structure_mismatch(learner.spec, spec):
        raise BadSetting("", mismatch)
    if entry.name not in MODEL.built_in and (doubt := structure_doubt(learner.spec, spec)):
        notes.append(f"The model has the task's tensors, but may compute something else: {doubt}.")
    return learner


def require_fit(model: object, spec: ModelSpec) -> None:
    """Raise `BadSetting` unless this is a PyTorch model with the task's tensors."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise BadSetting("", f"this one is a {type(model).__name__}")
    shapes = {name: list(values.shape) for name, values in model.state_dict().items()}
    declared = {tensor.name: tensor.shape for tensor in (*spec.tensors, *(spec.frozen.tensors if spec.frozen else ()))}
    if shapes != declared | {name: declared.get(first) for name, first in spec.tied.items()}:
        raise BadSetting("", "its tensors are not those that the task declares")


@contextmanager
def building() -> Iterator[None]:
    """Word a failure to build the model for the user."""
    try:
        yield
    except BadSetting as error:
        raise InputError(f"cannot build the model: {error.problem}") from None
    except (UnusableModel, ValueError) as fault:
        raise InputError(f"cannot build the model: {fault}") from None
