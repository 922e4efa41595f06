"""The plug-ins that only a run needs."""

from typing import Any

from fedwitness.attacks.functions import attack_from_functions
from fedwitness.attacks.registry import ATTACKS
from fedwitness.fl_nodes.data.partitions import PARTITIONS
from fedwitness.fl_nodes.data.sets.registry import DATA_SETS
from fedwitness.fl_nodes.learning.augmentations import AUGMENTATIONS
from fedwitness.fl_nodes.learning.models import MODELS
from fedwitness.fl_nodes.objectives.metrics import METRICS
from fedwitness.fl_nodes.objectives.registry import OBJECTIVES

from .kind import Factory, Kind


def _fado_class(module: dict[str, Any]) -> Factory:
    if "get_class" not in module:
        raise ValueError("it has no get_class(), as FADO's files have. To name a function, write file.py:build")
    found: Factory = module["get_class"]()
    return found


def _objective_metric_hints() -> dict[str, str]:
    owners: dict[str, list[str]] = {}
    for name, objective in OBJECTIVES.items():
        for metric in objective.directions:
            owners.setdefault(metric, []).append(name)
    return {
        metric: f"{metric} is always computed under the objective {' or '.join(names)}, so remove this entry."
        " To make it the main metric, set objective.metric."
        for metric, names in owners.items()
    }


ATTACK = Kind("attack", ATTACKS, "fedwitness.attacks", from_module=attack_from_functions)
MODEL = Kind("model", MODELS, "fedwitness.models", ("input_shape", "classes", "vocabulary"), _fado_class)
DATA = Kind("data set", DATA_SETS, "fedwitness.data", ("path",))
PARTITION = Kind("partition", PARTITIONS, "fedwitness.partitions")
METRIC = Kind("metric", METRICS, "fedwitness.metrics", name_hints=_objective_metric_hints())
OBJECTIVE = Kind("objective", OBJECTIVES, "fedwitness.objectives")
AUGMENTATION = Kind("augmentation", AUGMENTATIONS, "fedwitness.augmentations")
