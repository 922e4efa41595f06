"""How a scenario's clients train: the objective, the hyperparameters, and what an engine is started with."""

from collections.abc import Sequence
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.defenses.privacy import GaussianMechanism
from fedwitness.fl_nodes.learning.engine import Engine, Hyperparameters, PrivateEngine, UnfitModel
from fedwitness.fl_nodes.objectives.base import Objective

from ..errors import BadSetting
from ..plugins.experiments import AUGMENTATION, OBJECTIVE
from ..plugins.rules import ALGORITHM, DEFENSE, declaration
from ..scenarios.privacy_checks import uses_dp_sgd
from ..scenarios.schema import Scenario
from ..scenarios.training_checks import augmentation_text


def objective_of(scenario: Scenario) -> Objective:
    """Build the scenario's objective."""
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
    clients = scenario.clients
    return Hyperparameters(
        epochs=clients.epochs,
        batch_size=clients.batch_size,
        learning_rate=clients.learning_rate,
        optimizer=clients.optimizer,
        momentum=clients.momentum,
        weight_decay=clients.weight_decay,
        steps=clients.steps,
        augment=tuple(map(augmentation_text, clients.augment)),
    )


def check_noisy_steps(scenario: Scenario, defenses: Sequence[Defense], most_samples: int) -> None:
    """Raise `BadSetting` if a client with this many samples would take more steps than the accountant can handle."""
    for n, defense in enumerate(defenses):
        if isinstance(defense, GaussianMechanism):
            try:
                defense.require_few_steps(scenario.rounds, hyperparameters_of(scenario), most_samples)
            except ValueError as error:
                raise BadSetting(f"defenses.{n}", str(error)) from None


def engine_options(scenario: Scenario) -> dict[str, Any]:
    """The further arguments of `start_engine`."""
    own = [entry for entry in scenario.clients.augment if entry.name not in AUGMENTATION.built_in]
    return {
        "objective": objective_of(scenario),
        "own_augmentations": {augmentation_text(entry): AUGMENTATION.build(entry) for entry in own},
        # A function of the user's may return DP-SGD too.
        "may_train_privately": uses_dp_sgd(scenario) or any(d.name not in DEFENSE.built_in for d in scenario.defenses),
    }


def require_training(engine: Engine, scenario: Scenario) -> None:
    """Raise `UnfitModel` if the engine cannot train as the scenario asks."""
    algorithm = ALGORITHM.build(scenario.algorithm, Algorithm)
    engine.require(
        hyperparameters_of(scenario),
        corrects_gradients=algorithm.corrects_gradients,
        needs_settings=scenario.clients.schedule.name != "constant" or algorithm.counts_steps,
    )
    if uses_dp_sgd(scenario):
        if not isinstance(engine, PrivateEngine):
            raise UnfitModel("dp-sgd needs a torch.nn.Module. For a Keras model or an own learner, use client-dp")
        engine.require_private()
