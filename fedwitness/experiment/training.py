"""How a scenario's clients train: the objective, the hyperparameters, and what an engine is started with."""

from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.objectives.base import Objective

from ..plugins.experiments import OBJECTIVE
from ..plugins.rules import declaration
from ..scenarios.schema import Scenario


def objective_of(scenario: Scenario) -> Objective:
    objective: Objective = OBJECTIVE.build(scenario.objective, Objective)
    return objective


def declared_objective(scenario: Scenario) -> records.ObjectiveRule | None:
    """The objective as a task declares it. A classifier that goes by accuracy declares none."""
    objective = objective_of(scenario)
    if scenario.objective.name == "classification" and objective.metric == "accuracy":
        return None
    return records.ObjectiveRule(
        **declaration(OBJECTIVE, scenario.objective),
        targets=objective.targets,
        metric=objective.metric,
        higher_is_better=objective.higher_is_better,
    )


def hyperparameters_of(scenario: Scenario) -> Hyperparameters:
    """What the server asks of the clients, before the schedule scales the learning rate."""
    return Hyperparameters.read(scenario.clients.model_dump())


def engine_options(scenario: Scenario) -> dict[str, Any]:
    """The further arguments of `start_engine`."""
    return {}
