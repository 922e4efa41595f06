"""Refuses, before training, client settings that contradict each other or that a record could not state."""

import math

from fedwitness.fl_nodes.data.targets import DESCRIPTIONS, OBJECTIVES
from fedwitness.fl_nodes.learning.augmentations import as_text
from fedwitness.fl_nodes.objectives.base import Objective, defined_at

from ..errors import BadSetting, at
from ..plugins.digests import joint_digest
from ..plugins.experiments import AUGMENTATION, OBJECTIVE
from ..plugins.rules import declaration
from ..settings.groups import PlugIn
from .schema import Scenario

_LONGEST_TEXT = 256
# The lowest and highest value of each built-in metric.
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("accuracy", "auc", "f1", "sensitivity", "specificity", "exact_match"), (0, 1)),
    **dict.fromkeys(("loss", "rmse", "mae"), (0, math.inf)),
    "r2": (-math.inf, 1),
    "perplexity": (1, math.inf),
}


def check_training(scenario: Scenario) -> None:
    """Check the objective, and the keys under `clients` that say how to train."""
    with at("objective"):
        _check_objective(scenario.objective)
    clients = scenario.clients
    if clients.momentum and clients.optimizer != "sgd":
        raise BadSetting("clients.momentum", "this is a setting of sgd, not of adam")
    # By value, since a stored scenario.yaml holds every key.
    if clients.steps is not None and clients.epochs != 1:
        raise BadSetting("clients.steps", f"this replaces clients.epochs, which is {clients.epochs}. Give one of them.")
    for n, entry in enumerate(clients.augment):
        with at(f"clients.augment.{n}"):
            AUGMENTATION.build(entry)
            if len(augmentation_text(entry)) > _LONGEST_TEXT:
                raise BadSetting(
                    "", f"its name, parameters and digest exceed the {_LONGEST_TEXT} characters of a record"
                )


def _check_objective(entry: PlugIn) -> None:
    objective: Objective = OBJECTIVE.build(entry, Objective)
    if objective.targets not in DESCRIPTIONS:
        raise BadSetting("name", f"the `targets` of {entry.name} must be one of {', '.join(DESCRIPTIONS)}")
    if not (defined_at(objective, "loss") or defined_at(objective, "keras_loss")):
        raise BadSetting("name", f"{entry.name} must define `loss`, or subclass a built-in objective")
    try:
        direction = objective.higher_is_better
    except ValueError as error:
        raise BadSetting("metric", str(error)) from None
    if type(direction) is not bool or direction != objective.directions.get(objective.metric, direction):
        raise BadSetting("metric", f"{entry.name} sets higher_is_better to {direction!r}, against {objective.metric}")


def check_stop_at(stop_at: float, objective: Objective) -> None:
    """Refuse a value that the metric cannot take. A metric or a loss of the user's own may take any."""
    metric, built_in = objective.metric, OBJECTIVE.built_in[OBJECTIVES[objective.targets]]
    methods = "sample_metrics", "summary_metrics", *(("loss", "keras_loss") if metric == "loss" else ())
    is_own = any(getattr(type(objective), method) is not getattr(built_in, method) for method in methods)
    if is_own or metric not in built_in().directions:
        return
    lowest, highest = _RANGES[metric]
    if not lowest <= stop_at <= highest:
        bound = f"below {lowest}" if stop_at < lowest else f"above {highest}"
        raise BadSetting("stop_at", f"this goes by {metric}, which is never {bound}, so it cannot be {stop_at:g}")


def check_deployed_training(scenario: Scenario) -> None:
    """Refuse what a deployed client could not learn from the global record alone."""
    if scenario.clients.names:
        raise BadSetting("clients.names", "each silo names itself in its own config. Use clients.count.")
    for n, entry in enumerate(scenario.clients.augment):
        if entry.name not in AUGMENTATION.built_in:
            raise BadSetting(
                f"clients.augment.{n}",
                f"{entry.name} is your own code, and a deployed client never runs code that a ledger names."
                f" Use {', '.join(AUGMENTATION.built_in)}, or augment inside the model.",
            )


def augmentation_text(entry: PlugIn) -> str:
    """Write an augmentation as a record holds it, with every parameter and, for a user's own, its code's digest."""
    rule = declaration(AUGMENTATION, entry)
    text = as_text(rule["name"], AUGMENTATION.defaults(AUGMENTATION.find(entry.name)) | rule["parameters"])
    digests = [digest for digest in (rule["source_sha256"], *rule["files_sha256"].values()) if digest]
    if not digests:
        return text
    return f"{text} sha256:{digests[0] if len(digests) == 1 else joint_digest(digests)}"
