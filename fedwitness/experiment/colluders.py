"""Gives a simulation's colluders what members of the task would know."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from fedwitness.attacks.known_round import KnownTask
from fedwitness.chaincode.records import Join
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import GatewayClient

from .experiment import Experiment
from .nodes import task_model


def known_task(experiment: Experiment, view: TaskView, gateway: GatewayClient, nodes: Path) -> KnownTask:
    """Return what the colluders know. The joins are read on first use, when the rounds have begun."""
    return KnownTask(
        task=view.task,
        model=task_model(experiment, view.task, nodes),
        rules=replace(experiment.rules, secret=None),
        members=view.members(),
        places=view.roster.places,
        joined=cache(lambda: {j.node_id: j.num_samples for j in view.joins(gateway) if isinstance(j, Join)}),
        samples_of=lambda node_id: experiment.data.train[experiment.shares[node_id].train],
    )
