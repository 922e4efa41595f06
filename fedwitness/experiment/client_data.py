"""Gives the samples that a simulated client holds, and commits to."""

import copy
from collections.abc import Callable
from pathlib import Path

from fedwitness.attacks.on_nodes import NodeAttacks
from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.events import Emit, ignore

from .experiment import Experiment
from .nodes import task_model


def data_loader(
    experiment: Experiment, task: records.Task, nodes: Path, node_id: str, emit: Emit = ignore
) -> Callable[[], tuple[Samples, Samples]]:
    """Return a function that gives a fresh copy of the client's training samples and test samples.

    Attacks with `before_commitment` run here, once. They use the engine and the global generators, so nothing may train
    meanwhile. The function that is returned uses neither. `nodes` is as in `task_model`.
    """
    data, share = experiment.data, experiment.shares[node_id]
    campaigns = [c for c in experiment.campaigns if c.before_commitment and node_id in c.targets]
    if not campaigns:
        return lambda: (data.train[share.train], data.test[share.test])
    attacks = NodeAttacks(node_id, campaigns, task_model(experiment, task, nodes), emit)
    poisoned = attacks.held_samples(data.train[share.train], experiment.learner.first_model(task.model))
    return lambda: (copy.deepcopy(poisoned), data.test[share.test])
