"""Has a silo confirm that a task after a withdrawal starts from a model that nobody has trained."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.weights import UnusableModel, Weights, size_limit, with_tied

from ..errors import RunFailed
from ..experiment.learner import Learner
from ..scenarios.schema import Scenario

# Another CPU draws the same random numbers, but may round them otherwise.
_TOLERANCE = 1e-5


def confirm_fresh_start(
    scenario: Scenario,
    data: DataSet,
    task: records.Task,
    fetch: Callable[[records.FileRef, str], Path],
    frozen_before: records.FrozenFile | None,
) -> None:
    """Build the model from the task's seed, and raise `RunFailed` unless the task's first model has those values.

    Frozen tensors may also be `frozen_before`, those of the first task, since only the server may have their source.
    """
    assert task.follows and task.follows.fresh
    fresh, model = task.follows.fresh, task.model
    if fresh.size > size_limit(model.tensors):
        raise RunFailed(f"the task's first model has {fresh.size} bytes, which is more than its tensors need")
    learner = Learner(scenario, data, will_fork=False, seed=fresh.seed)
    own = with_tied(learner.first_model(learner.spec) | learner.frozen_weights(), learner.spec.tied)
    try:
        _require_same(own, load_weights(fetch(fresh, "the first model"), model.tensors))
        if (frozen := model.frozen) and frozen not in (frozen_before, learner.spec.frozen):
            _require_same(own, load_weights(fetch(frozen, "the model's frozen tensors"), frozen.tensors))
    except UnusableModel as error:
        raise RunFailed(f"the server's first model does not fit its own task: {error}") from None


def _require_same(own: Weights, declared: Weights) -> None:
    for name, values in declared.items():
        if not np.allclose(values.astype(np.float64), own[name].astype(np.float64), _TOLERANCE, _TOLERANCE):
            raise RunFailed(
                f"a silo has withdrawn, and this silo cannot confirm that nothing of it is left: the first model's "
                f"{name!r} is not what the task's seed gives here. Either the server did not start anew, or the model "
                "is built otherwise on its host. Every role needs the same libraries, the same pretrained weights, "
                "and a builder that draws only on the global random generators."
            )
