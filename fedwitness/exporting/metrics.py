"""Scores predictions against their labels, with the metrics of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.objectives.base import Objective, Predictions
from fedwitness.fl_nodes.objectives.classification import Classification

from ..inference.inputs.raw import Labels
from ..inference.models import building
from ..plugins.experiments import OBJECTIVE
from ..settings.groups import PlugIn
from .description import Description
from .runner import OBJECTIVES, trial_data


def metrics_of(
    values: NDArray[Any], labels: Sequence[Labels], description: Description
) -> tuple[dict[str, float | None], int, str | None]:
    """Return the metrics, the number of inputs with a label and, of two classes, the positive one."""
    is_given = np.concatenate([part.is_given for part in labels])
    if not is_given.any():
        return {}, 0, None
    values, y = values[is_given], np.concatenate([part.y for part in labels if len(part.y)])
    name, declared = OBJECTIVES[description.targets], description.objective
    parameters = declared.parameters if declared and declared.name == name else {}
    with building():
        objective: Objective = OBJECTIVE.build(PlugIn.check(parameters | {"name": name}), Objective)
        objective.check(data := trial_data(description.task_format()))
    each = {} if description.targets == "numbers" else objective.sample_metrics(values, y)
    means = {name: float(np.mean(own)) for name, own in each.items()}
    metrics = {**means, **objective.summary_metrics(Predictions(lambda: iter([(values, y)]), means))}
    return metrics, len(y), objective.positive_label(data) if isinstance(objective, Classification) else None
